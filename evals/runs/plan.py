"""From a spec to a plan: its data is read, its sets are complete and its scorers are chosen. No model is loaded yet."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, Literal

from evals.datasets import BUILT_IN_SETS, PromptSet, ReadOptions, promptfoo, read_cases
from evals.datasets.choices import reference_under
from evals.datasets.clusters import clusters_of
from evals.datasets.overlap import overlap
from evals.datasets.paths import value_at
from evals.datasets.shots import Shots, own_rows_needed
from evals.datasets.text import display_name
from evals.floor.indexer import NO_FLOOR, Indexer
from evals.runs import web_limits
from evals.runs.constraints import constraint_of, with_classes
from evals.scorers import AUTO, Scoring
from evals.scorers.automatic import classes_of
from evals.store.folder import RunFolder
from evals.types.cases import Case, cases_named
from evals.types.mapping import FieldMapping
from evals.types.notes import Note
from evals.types.records import Manifest, Overlap, RunSet
from evals.types.sets import NO_LLM, RECIPE_KEYS, EvalSet
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.profiles import Profile, load_profile
from handler_core.prompts.recipe import Example, Recipe
from handler_core.settings import Settings
from handler_core.wording import Hint, counted, list_names


@dataclass(frozen=True)
class Plan:
    spec: Spec
    source: str
    cases: list[Case]
    sets: list[RunSet]
    scoring: Scoring
    shots: Shots | None = None
    notes: list[Note] = field(default_factory=list)
    train_overlap: dict[str, Overlap] = field(default_factory=dict)
    mapping: FieldMapping = field(default_factory=FieldMapping)
    surveyed: list[Case] = field(default_factory=list)  # the file's cases, also past the limit
    trained: list[Case] = field(default_factory=list)  # the cases of `train`

    indexer: Indexer | None = None  # of `train`, or of the rows that a tuning searches on
    indexed: Sequence[RunSet] = ()  # an earlier run's sets, whose indexes serve where there is no `train`

    search: Literal["recipe", "parameters"] | None = None  # what a tuning searches
    earlier: RunFolder | None = None  # the run whose reviews and votes count in this one

    @cached_property
    def clusters(self) -> dict[str, str]:
        return clusters_of(self.cases, self.sets, self.spec.cluster)

    def with_searched(self, identities: Iterable[str]) -> "Plan":
        """Mark the rows on which a search chose one of the sets, and all others of their clusters."""
        if not (searched := {self.clusters[case.id] for case in chain(*cases_named(identities, self.cases).values())}):
            return self
        marks: dict[str, Overlap] = {id: "searched" for id, cluster in self.clusters.items() if cluster in searched}
        return replace(self, train_overlap=self.train_overlap | marks)

    def with_floor(self) -> "Plan":
        """Add the set `no_llm`, where there are training rows and its answers can be scored."""
        if not (indexer := self.indexer):
            return self
        deciding = self.scoring.scorers[self.scoring.deciding]
        can_score = (
            not deciding.continuations and len({case.references[0] for case in self.cases if case.references}) > 1
        )
        is_wanted = self.spec.embedder != NO_FLOOR and all(eval_set.name != NO_LLM for eval_set in self.sets)
        if not (is_wanted and can_score) or any(case.follow_ups for case in self.cases):
            return replace(self, notes=[*self.notes, *indexer.notes])
        if not indexer.rows:
            note = Note(f"There is no {NO_LLM}, since each training row lacks a reference or repeats a test row.")
            return replace(self, notes=[*self.notes, note])
        floor = self.completed(EvalSet(name=NO_LLM, template=self.sets[0].template))
        return replace(self, sets=[*self.sets, floor], notes=[*self.notes, *indexer.notes])

    @property
    def size(self) -> int:
        return len(self.cases) * len(self.sets) * self.spec.repeats

    def completed(self, eval_set: EvalSet, examples: Sequence[Case] = ()) -> RunSet:
        """`examples` are for a set without `shots`."""
        try:
            return self._completed(with_classes(eval_set, self.mapping.classes, self.cases), examples)
        except RequestError as error:
            raise error.within(f"set {eval_set.name!r}") if error.field == "constrain" else error from None

    def _completed(self, eval_set: EvalSet, given: Sequence[Case]) -> RunSet:
        if eval_set.replies:  # only a template, which shows what they answer, means anything to them
            return RunSet(name=eval_set.name, replies=eval_set.replies, template=eval_set.template)
        if eval_set.name == NO_LLM:
            bare = RunSet(name=NO_LLM, template=eval_set.template, system="", prefill="", mode="chat")
            return bare.model_copy(update=self._index_of(bare))
        cases = given or (self.shots.cases_for(eval_set) if self.shots else [])
        recipe = Recipe(template=eval_set.template)
        examples = [Example(input=case.under(recipe).question, output=reference_under(case, recipe)) for case in cases]
        rows = [case.as_json(with_columns=True) for case in cases]
        run_set = RunSet(**dict(eval_set), examples=examples, example_rows=rows)
        if run_set.nearest:
            run_set = run_set.model_copy(update=self._index_of(run_set))
        if run_set.constrain:
            constraint = constraint_of(run_set, self.mapping.classes, self.surveyed or self.cases)
            return run_set.model_copy(update={"constraint": constraint})
        return run_set

    def _index_of(self, eval_set: RunSet) -> dict[str, Any]:
        if self.indexer:
            return self.indexer.fields(eval_set.template, eval_set.nearest)
        for earlier in self.indexed:
            is_alike = eval_set.name == NO_LLM or earlier.template == eval_set.template
            if earlier.index and is_alike and earlier.nearest == eval_set.nearest:
                return {name: getattr(earlier, name) for name in ("template", "index", "index_digest", "doubted")}
        hint = Hint("Name their file", "train")
        raise RequestError("needs training rows", "pick" if eval_set.nearest else NO_LLM, hint)


def make_plan(
    spec: Spec,
    settings: Settings,
    *,
    from_web: bool = False,
    added: Sequence[Case] = (),
    source: str | None = None,
    earlier: Manifest | None = None,
    indexed: Sequence[RunSet] = (),
) -> Plan:
    """Read a spec's data and complete its sets and scorers.

    A plan from the web is held to the web's limits, and can name no file or code. `added` cases follow the data.

    Scorers that the `earlier` run chose for the same references stay.
    """
    limits = settings.for_uploads() if from_web else settings
    data, config_notes = _data(spec.data), []
    if isinstance(data, Path) and (
        config := promptfoo.read_config(data, limits, spec.encoding, may_read_files=not from_web)
    ):
        spec, source = _with_prompts(spec, config.sets), source or display_name(data)
        data, config_notes = config.rows, config.notes
    if from_web:
        web_limits.check_sets(spec, settings)
    if spec.sets.get(NO_LLM):
        raise RequestError("is the name of the floor, which takes no values. Choose another name.", f"set {NO_LLM!r}")
    sets = spec.all_sets
    is_remote = spec.ray or all(spec.endpoint if each.endpoint is None else each.endpoint for each in sets)
    if spec.forgetting and is_remote:
        raise RequestError("needs the model in this process, and not on a server or a cluster", "forgetting")
    variants = sets + _tuning_variants(spec, sets[0])
    limit, max_rows = spec.limit, None
    if from_web and (limit or inf) > (most := settings.max_web_outputs // (len(sets) * spec.repeats)):
        # One row too many is enough to refuse the run, however long the file is.
        limit, max_rows = most + 1, most + own_rows_needed(variants)
    options = ReadOptions(
        mapping=spec.stated_mapping,
        replies=tuple(variant.replies for variant in variants if variant.replies),
        grouping=tuple(filter(None, [spec.by, spec.cluster])),
        encoding=spec.encoding,
        needs_references=not spec.scorers or AUTO in spec.scorers,
        split=spec.split,
        subset=spec.subset,
        templates=tuple(dict.fromkeys(variant.template or None for variant in variants)),
        limit=limit and limit + own_rows_needed(variants),
        max_rows=max_rows,
        skip_bad_rows=spec.skip_bad_rows,
        profile=load_profile(settings.profile),
    )
    found = PromptSet("added") if added and not spec.data else read_cases(data, options, limits)
    shots = Shots(options, limits, may_read_files=not from_web)
    cases, notes = shots.set_aside(variants, found.cases) if found.cases else ([], [])
    cases = cases[:limit] + _with_free_ids(added, found.cases)
    notes = [found.describe_columns(), *found.notes, *notes] if found.roles else found.notes + notes
    notes += config_notes + _notes_on_stored_replies(sets, cases)
    if found.faults:
        notes.append(Note(f"{counted(len(found.faults), 'row was', 'rows were')} skipped:\n{found.describe_faults()}"))
    if spec.adapters:
        notes += _notes_on_unused_adapters(spec, settings, [*variants, *cases, options.profile])
    if from_web:
        settings.enforce("max_web_outputs", len(cases) * len(sets) * spec.repeats, "prompts times sets times repeats")
    if any(variant.mode == "raw" for variant in variants) and (
        case := next((case for case in cases if case.follow_ups), None)
    ):
        raise RequestError("has several turns, which raw mode cannot replay", f"case {case.id}")
    scorers = spec.scorers
    if spec.compares_checkpoints and any(case.references for case in cases):
        scorers = [*(scorers or [AUTO]), "loss"]
    surveyed = [*found.surveyed, *added]
    trained = _training_cases(spec.train, options, limits, notes) if spec.train else []
    classes = options.mapping.classes or classes_of(surveyed, trained)
    scoring = Scoring.choose(
        scorers,
        cases,
        surveyed=surveyed,
        classes=classes,
        run_tests=spec.run_tests,
        own_code=not from_web,
        data=spec.data,
        judge=spec.judge_set,
        earlier=earlier if earlier and _has_same_task(earlier, spec, source or found.name, found.mapping) else None,
    )
    in_training = overlap(cases, trained) if trained else {}
    mapping = found.mapping.model_copy(update={"classes": classes})
    plan = Plan(spec, source or found.name, cases, [], scoring, shots, notes, in_training, mapping, surveyed, trained)
    indexer = Indexer(trained, cases, classes, spec.embedder, is_own_file=False) if trained else None
    plan = replace(plan, indexer=indexer, indexed=indexed)
    plan = replace(plan, sets=[plan.completed(eval_set) for eval_set in sets])
    if spec.score and spec.score not in scoring.names:
        raise RequestError(f"choose from {list_names(scoring.names)}", "score")
    if spec.by and all(value_at(case.columns, spec.by) is None for case in cases):
        raise RequestError(f"choose from {list_names(cases[0].columns)}", "by")
    if spec.cluster:
        clusters_of(cases, [], spec.cluster)  # a column that no row has is refused before a model loads
    if from_web:
        tried = [*plan.sets, *map(plan.completed, variants[len(sets) :])]
        web_limits.check_prompts(cases, tried, scoring, spec.repeats, settings)
    return plan


def _has_same_task(earlier: Manifest, spec: Spec, source: str, mapping: FieldMapping) -> bool:
    before = earlier.source, earlier.spec.run_tests, bool(earlier.spec.judge)
    has_same_references = earlier.mapping.answer_paths == mapping.answer_paths or not mapping.stated.keys() - {
        "classes"
    }
    had_references = next(iter(earlier.scores.values())).evidence != "faults"
    return before == (source, spec.run_tests, bool(spec.judge)) and has_same_references and had_references


def _with_prompts(spec: Spec, prompts: dict[str, dict[str, str]]) -> Spec:
    """Cross the sets that have no template of their own with the prompts of a promptfoo config."""
    sets = {}
    for eval_set in spec.all_sets:
        if eval_set.template or not prompts:
            sets[eval_set.name] = eval_set.values
            continue
        for label, recipe in prompts.items():
            of_named_set = eval_set.name if len(prompts) == 1 else f"{label}, {eval_set.name}"
            sets[of_named_set if spec.sets or spec.grid else label] = recipe | eval_set.values
    return spec.model_copy(update={"sets": sets, "grid": {}})


def _notes_on_stored_replies(sets: list[EvalSet], cases: list[Case]) -> list[Note]:
    stored = [eval_set for eval_set in sets if eval_set.replies]
    if stored and (case := next((case for case in cases if case.follow_ups), None)):
        raise RequestError("has several turns, and a field holds only one reply", f"case {case.id}")
    return [
        Note(f"{eval_set.name} takes its replies from the data, so this has no effect on it: {list_names(unused)}.")
        for eval_set in stored
        if (unused := sorted(eval_set.values.keys() - {"replies", "template"}))
    ]


def _data(data: str | list[object]) -> Path | list[object]:
    if isinstance(data, list):
        return data
    return Path(data) if Path(data).exists() else BUILT_IN_SETS.get(data, Path(data))


def _training_cases(name: str, options: ReadOptions, limits: Settings, notes: list[Note]) -> list[Case]:
    """Read a training file by the test file's columns if it has them, and otherwise by its own."""
    lenient = ReadOptions(
        FieldMapping(answer_as=options.mapping.answer_as),
        split=options.split and "train",
        subset=options.subset,
        encoding=options.encoding,
        skip_bad_rows=True,
        is_test_data=False,
    )
    try:
        like_test = options.mapping.model_copy(update={"id": ""})
        found = read_cases(_data(name), replace(lenient, mapping=like_test, templates=options.templates), limits)
    except RequestError:
        found = read_cases(_data(name), replace(lenient, split=None), limits)
    skipped = f"; {len(found.faults):,} more could not be read" if found.faults else ""
    notes.append(Note(f"The prompts were looked for among {len(found.cases):,} rows of {found.name}{skipped}."))
    return found.cases


def _notes_on_unused_adapters(spec: Spec, settings: Settings, pickers: list[EvalSet | Case | Profile]) -> list[Note]:
    picked = [picker.parameters.get("adapter") for picker in pickers] + spec.space.get("adapter", [])
    return [
        Note(f"No set picks the adapter {name}, so it is not evaluated. Give a set adapter={name}.")
        for name in settings.adapters
        if name not in picked
    ]


def _tuning_variants(spec: Spec, baseline: EvalSet) -> list[EvalSet]:
    """Make one set for each part of a recipe that a tuning may try, since the data must fit them all."""
    return [
        EvalSet.of("space", baseline.values | {name: value})
        for name in RECIPE_KEYS
        for value in spec.space.get(name, ())
    ]


def _with_free_ids(added: Sequence[Case], others: list[Case]) -> list[Case]:
    taken = {case.id for case in others}
    ids = (id for number in range(1, len(others) + len(added) + 1) if (id := f"added-{number}") not in taken)
    return [case.model_copy(update={"id": id}) for case, id in zip(added, ids, strict=False)]
