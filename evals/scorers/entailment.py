"""The scorers that ask a small entailment model whether one text follows from another."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from evals.context import EvalContext
from evals.datasets.cells import as_prose
from evals.datasets.layouts import NAMES
from evals.scorers.entailment_model import EntailmentModel, Pair
from evals.scorers.matching import contains, token_f1
from evals.scorers.types import Answer, Outcome, Sample, Score, Scorer, mean_of_turns, quoted, unanswerable, unclear
from evals.types.cases import Case, digest
from evals.types.progress import Progress
from evals.types.records import Judgement, ScoreInfo

DEFAULT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
_SHORT_ANSWER = 8  # words; such a reference says nothing without its question
_QUESTION_CHARACTERS = 300
_SENTENCE_END = re.compile(r"(?<=[^\s.]{2}[.!?])\s+(?![a-z])|(?<=[。！？।])|\n+")
_PASSAGES = 4
_BATCH = 16


class Entailments:
    """Asked twice: first to collect the pairs, and then with the model's verdicts on them."""

    def __init__(self, model: EntailmentModel) -> None:
        self.model = model
        self.verdicts: dict[Pair, Judgement | None] = {}

    def of(self, premise: str, claim: str) -> tuple[float, float]:
        """The probabilities that the claim follows, and that it is contradicted.

        Each piece of a long claim must follow from some piece of the premise.
        """
        found = []
        for part in self.model.pieces(claim, 1 / 3):
            pairs = [(piece, part) for piece in self._passages(premise, part)]
            verdicts = [verdict for pair in pairs if (verdict := self.verdicts.setdefault(pair, None))]
            follows = max((verdict.probability for verdict in verdicts), default=0)
            found.append(
                (follows, min(1 - follows, max((verdict.contradiction or 0 for verdict in verdicts), default=0)))
            )
        return min(follows for follows, _ in found), max(contradicted for _, contradicted in found)

    def _passages(self, premise: str, claim: str) -> list[str]:
        """Pick the sentences nearest to the claim. In a long premise, a small model finds anything entailed."""
        sentences = [piece for sentence in _sentences(premise) for piece in self.model.pieces(sentence, 0.3)]
        if len(sentences) <= _PASSAGES and len(self.model.pieces(premise, 0.3)) == 1:
            return [premise]
        nearest = sorted(range(len(sentences)), key=lambda at: -token_f1(sentences[at], claim))[:_PASSAGES]
        together = [sentences[at] for at in sorted(nearest[:2])]
        return [" ".join(together), *(" ".join(sentences[max(0, at - 1) : at + 1]) for at in nearest)]


@dataclass(frozen=True)
class EntailmentScorer(Scorer):
    model: str
    score: Callable[[Answer, Entailments], Score | None]

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        entailments = Entailments(EntailmentModel(self.model))

        def score(answer: Answer) -> Score | None:
            return (self.name == "meaning" and unanswerable(answer, self.info)) or self.score(answer, entailments)

        def outcomes() -> list[Outcome]:
            return [None if sample.output.error else mean_of_turns([*map(score, sample.answers)]) for sample in samples]

        outcomes()
        entailments.verdicts |= _verdicts(entailments.model, entailments.verdicts, context)
        return outcomes()


def scorer(name: str, model: str) -> Scorer:
    info = ScoreInfo(evidence="meaning", loads_model=True)
    return EntailmentScorer(name, info, model, _meaning if name == "meaning" else _grounded, version=model)


def context_of(case: Case) -> str:
    """Return the mapped context, or else the row's passages or text."""
    parts = (as_prose(value) for name in (*NAMES.contexts, *NAMES.texts) if (value := case.column(name)))
    return case.context or "\n\n".join(parts)


def _meaning(answer: Answer, entailments: Entailments) -> Score | None:
    if answer.references and not answer.text.strip():
        return Score(0, "it is empty")
    scores = [_against(answer, reference, entailments) for reference in answer.references]
    return max(scores, key=lambda score: (score.value, score.is_unclear), default=None)


def _against(answer: Answer, reference: str, entailments: Entailments) -> Score:
    if len(reference.split()) <= _SHORT_ANSWER:
        question = answer.case.question.strip().rpartition("\n")[2][-_QUESTION_CHARACTERS:]
        question += "?" if question[-1:].isalnum() else ""
        reply, wanted = f"{question} {answer.text}", f"{question} {reference}"
        follows, contradicted = entailments.of(reply, wanted)
        if max(follows, entailments.of(wanted, reply)[0]) > 0.5:
            return Score(1, f"it says what {quoted(reference)} says")
        if contains(answer.text, reference) and contradicted < 0.9:
            return Score(1, f"it holds {quoted(reference)}")
        return Score(0, f"it {'contradicts' if contradicted > 0.5 else 'does not say'} {quoted(reference)}")
    # A reply that says only a part of a long reference follows from it, so only the other way counts.
    verdicts = {sentence: entailments.of(answer.text, sentence) for sentence in _sentences(reference)}
    if opposed := next((sentence for sentence, (_, contradicted) in verdicts.items() if contradicted > 0.5), None):
        return Score(0, f"it contradicts {quoted(opposed)}")
    lacking = [sentence for sentence, (follows, _) in verdicts.items() if follows <= 0.5]
    if len(lacking) == len(verdicts):
        return unclear("it neither says nor contradicts what the reference says")
    return Score(1 - len(lacking) / len(verdicts), f"it lacks {quoted(lacking[0])}" if lacking else "it says all of it")


def _grounded(answer: Answer, entailments: Entailments) -> Score | None:
    """The share of its sentences that the context supports."""
    if not (source := context_of(answer.case)):
        return None
    if not answer.text.strip():
        return Score(0, "it is empty")
    sentences = _sentences(answer.text)
    unsupported = [
        sentence
        for sentence in sentences
        if not contains(source, sentence) and entailments.of(source, sentence)[0] <= 0.5
    ]
    reason = f"the context does not support {quoted(unsupported[0])}" if unsupported else "the context supports it all"
    return Score(1 - len(unsupported) / len(sentences), reason)


def _sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if any(map(str.isalnum, part))] or [text]


def _verdicts(model: EntailmentModel, pairs: Iterable[Pair], context: EvalContext) -> dict[Pair, Judgement]:
    keys = {pair: digest(model.identity, pair) for pair in pairs}
    due = sorted((pair for pair, key in keys.items() if key not in context.judgements), key=lambda pair: len(str(pair)))
    progress = Progress(total=len(keys), reused=len(keys) - len(due), unit="pairs of texts")
    for start in range(0, len(due), _BATCH):
        context.raise_if_stopped()
        batch = due[start : start + _BATCH]
        for pair, (follows, contradicted) in zip(batch, model.probabilities(batch), strict=True):
            context.keep_judgement(Judgement(key=keys[pair], probability=follows, contradiction=contradicted))
        progress.made += len(batch)
        context.on_progress(progress)
    return {pair: context.judgements[key] for pair, key in keys.items()}
