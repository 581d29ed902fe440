"""Builds the indexes of a run from its training rows. No test row is among them, nor a near copy of one."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rapidfuzz.distance import Prefix

from evals.datasets.choices import reference_under
from evals.datasets.overlap import overlap
from evals.floor.classifier import Trainer
from evals.floor.embedding import choose_embedder
from evals.scorers.labels import class_key
from evals.types.cases import Case, digest
from evals.types.notes import Note
from evals.types.records import DoubtedLabel
from evals.types.sets import NO_LLM
from handler_core.errors import RequestError
from handler_core.prompts.recipe import Recipe
from handler_core.retrieval.embedders import Embedder, NgramEmbedder
from handler_core.retrieval.index import Catalog, Index, unframed
from handler_core.wording import list_names

NO_FLOOR = "none"  # as the embedder
_MIN_FRAMED = 5  # fewer rows may share a start by chance
_MAX_DOUBTS = 2000

Fields = dict[str, Any]  # of a RunSet


class Indexer:
    """`trained` may be rows of the test file that a search uses. `tested` are those that it must not see."""

    def __init__(
        self,
        trained: list[Case],
        tested: list[Case],
        classes: Sequence[str],
        embedder: str | None,
        *,
        is_own_file: bool,
    ) -> None:
        self._trained, self._tested, self._is_own_file = trained, tested, is_own_file
        self._classes = {class_key(name): name for name in classes}
        self._stated_embedder = None if embedder == NO_FLOOR else embedder
        self._embedder: Embedder | None = None
        self._built: dict[tuple[str | None, int], Fields] = {}
        self.notes: list[Note] = []

    @cached_property
    def rows(self) -> list[Case]:
        answered = [case for case in self._trained if case.references and not case.follow_ups]
        repeated = overlap(answered, self._tested) if answered else {}
        return [case for case in answered if case.id not in repeated]

    def fields(self, template: str | None, nearest: int) -> Fields:
        """Return a set's index: for so many nearest examples, or without any for the floor."""
        if not self.rows:
            raise RequestError("has no row with a reference that is not also a test row", "train")
        if (template, nearest) not in self._built:
            self._built[template, nearest] = self._build(template, nearest)
        return self._built[template, nearest]

    def _build(self, template: str | None, nearest: int) -> Fields:
        pairs = [self._pair(case, template) for case in self.rows]
        inputs, outputs = map(
            list, zip(*(dict(pairs).items() if nearest or not self._are_classes else pairs), strict=True)
        )
        frame = _frame_of(inputs)
        texts = [unframed(text, frame) for text in inputs]
        if not self._embedder:
            self._embedder, self.notes = choose_embedder(
                self._stated_embedder, texts, outputs, are_classes=self._are_classes
            )
        embedder, arrays = self._embedder, dict[str, Any]()
        catalog = Catalog(
            embedder=embedder.name, revision=embedder.revision, frame=frame, inputs=inputs, outputs=outputs
        )
        contents, doubted = catalog.model_dump_json(), []
        if isinstance(embedder, NgramEmbedder):
            catalog.ngrams, arrays["idf"] = embedder.ngrams, embedder.idf
        if self._are_classes and not nearest:
            trainer = Trainer(embedder, texts, outputs)
            catalog.inputs, catalog.outputs, arrays = [], trainer.classes, arrays | trainer.weights()
            doubted = self._doubted(embedder, template, frame)
            self._note_unlearned(trainer.classes)
        elif not isinstance(embedder, NgramEmbedder):
            arrays["vectors"] = embedder.encode(texts)
        index = Index((catalog, arrays), embedder)
        if nearest:
            asked = [*self._tested, *(self._trained if self._is_own_file else ())]
            index.remember([*dict.fromkeys(query_of(case, template) for case in asked)], nearest)
        name = digest(contents, index.is_classifier, catalog.ngrams, catalog.picks)
        return {"index": index, "index_digest": name, "doubted": doubted}

    @cached_property
    def _are_classes(self) -> bool:
        """Tell whether each row has one class. The training data may have some that the test data lacks."""
        names = {class_key(case.references[0]) for case in self.rows}
        has_several = any(len(case.labels or ()) > 1 or case.options for case in self.rows)
        return not has_several and 1 < len(names) <= 2 * len(self._classes)

    def _note_unlearned(self, learned: list[str]) -> None:
        known = {*map(class_key, learned)}
        if lacking := [name for key, name in self._classes.items() if key not in known]:
            text = f"{NO_LLM} never answers {list_names(lacking)}, since only test rows or their copies have that."
            self.notes = [*dict.fromkeys([*self.notes, Note(text)])]

    def _pair(self, case: Case, template: str | None) -> tuple[str, str]:
        output = reference_under(case, Recipe(template=template)) if case.options else case.references[0]
        return query_of(case, template), self._classes.get(class_key(output), output)

    def _doubted(self, embedder: Embedder, template: str | None, frame: tuple[str, str]) -> list[DoubtedLabel]:
        """Check the labels of both files. This classifier sees the test rows, so it answers none of them."""
        marked = [(case, not self._is_own_file) for case in self._trained] + [(case, False) for case in self._tested]
        marked = [(case, is_trained) for case, is_trained in marked if case.references]
        inputs, labels = zip(*(self._pair(case, template) for case, _ in marked), strict=True)
        doubted = [
            DoubtedLabel(
                case_id=marked[at][0].id,
                is_training_row=marked[at][1],
                reference=labels[at],
                answer=answer,
                probability=probability,
                is_sure=is_sure,
            )
            for at, answer, probability, is_sure in Trainer(
                embedder, [unframed(text, frame) for text in inputs], labels
            ).doubts()
            if is_sure or not marked[at][1]
        ]
        return sorted(doubted, key=lambda label: (not label.is_sure, -label.probability))[:_MAX_DOUBTS]


def query_of(case: Case, template: str | None) -> str:
    """Return the row's last message under the template. A training row without its fields is a prompt already."""
    with suppress(RequestError):
        return case.under(Recipe(template=template, mode="chat")).question
    return case.question


def _frame_of(inputs: list[str]) -> tuple[str, str]:
    """Find the whole words that all inputs start with, and those that they end with."""
    if len({*inputs}) < _MIN_FRAMED:
        return "", ""
    return _common_start(inputs), _common_start([text[::-1] for text in inputs])[::-1]


def _common_start(texts: list[str]) -> str:
    """Return what all texts start with, up to its last white space."""
    shared = min(texts)[: Prefix.similarity(min(texts), max(texts))]
    return shared[: max(map(shared.rfind, " \n\t")) + 1]
