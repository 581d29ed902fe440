"""Keeps a run's folder up to date while a strategy works: its sets, its outputs, its notes and its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from itertools import chain

from evals.context import EvalContext, StoppedError
from evals.runs.evaluator import Evaluator, OutputCache, Recorder, by_model
from evals.runs.latency import timed
from evals.runs.plan import Plan
from evals.runs.preflight import check_models
from evals.runs.shared_sampling import samples_as
from evals.runs.tasks import check_template
from evals.store.folder import StorageError, as_line
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.outputs import Output, Place
from evals.types.progress import Progress
from evals.types.records import Manifest, Phase, RunSet, RunState, Sequential
from evals.types.sets import NO_LLM
from handler_core.errors import HandlerError, RequestError
from handler_core.wording import list_names

Measure = Callable[[RunSet], RunSet]  # adds to a set while its model is loaded


class RunWriter(Recorder):
    """Use it inside `opened`, which holds the folder and records how the run ends."""

    def __init__(self, plan: Plan, context: EvalContext) -> None:
        super().__init__(context, Progress())
        self.plan = plan
        self.sequential: Sequential | None = None
        self.measure: Measure | None = None
        self.has_committed = False

    @contextmanager
    def opened(self, *, keep_other_sets: bool) -> Iterator[None]:
        plan, spec, folder = self.plan, self.plan.spec, self.context.folder
        wanted: dict[Phase, object] = {"search": spec.tune, "generation": True, "forgetting": spec.forgetting}
        wanted["scoring"] = plan.scoring.loads_model
        self.state = RunState(phases={phase: False for phase, is_wanted in wanted.items() if is_wanted})
        named = {eval_set.name for eval_set in plan.sets}
        others = [each for each in self._stored_sets().values() if keep_other_sets and each.name not in named]
        shared_sampling = check_models(plan, others, self.context)
        self._servers = self.context.servers  # it must see the folder as it was

        with folder.locked():
            self.earlier = self._stored_sets()
            self.evaluator = Evaluator(
                self.context,
                OutputCache(self.context),
                plan.scoring,
                spec.repeats,
                spec.seed,
                shared_sampling=shared_sampling,
            )
            self.start_over(plan, keep_other_sets=keep_other_sets)
            if not spec.tune:
                self.plan = plan.with_searched(row for eval_set in self.sets.values() for row in eval_set.chosen_on)
            try:
                yield
            except BaseException as error:
                self._record_ending(error)
                raise
            self.state.phases = dict.fromkeys(self.state.phases, True)
            self.commit()

    def start_over(self, plan: Plan, *, keep_other_sets: bool = False) -> None:
        """The first of several named sets is the baseline. A lone one joins the run under the baseline that it has."""
        self.plan, self._notes = plan, plan.scoring.notes + plan.notes
        self.outputs: dict[str, dict[Place, Output]] = {}  # by set
        self._started: set[str] = set()
        named = {eval_set.name: eval_set for eval_set in plan.sets}
        others = [name for name in self.earlier if name not in named]
        kept = [name for name in others if keep_other_sets and self._can_stay(self.earlier[name])]
        order = [*named][:1] if len(named.keys() - ({NO_LLM} - plan.spec.sets.keys())) > 1 else []
        order += [name for name in self.earlier if name in (*named, *kept)] if kept else []
        first, *later = dict.fromkeys([*order, *named])
        self.sets = {name: named.get(name) or self.earlier[name] for name in [first, *sorted(later, key=NO_LLM.__eq__)]}
        self.progress = Progress(total=len(self.sets) * self._outputs_per_set)
        if kept and not plan.spec.compares_checkpoints:
            self._note(
                f"Kept from before, as they were run: {list_names(kept)}. The baseline is {next(iter(self.sets))}."
            )
        if others and not keep_other_sets:
            self._note(f"No longer shown: {list_names(others)}. Their outputs are kept, should you name them again.")

    def evaluate_round(self, sets: list[RunSet], cases: list[Case], standing: Sequential) -> list[Output]:
        """Add a round of `until_sure` to the run, and return its outputs."""
        self.sequential = standing
        left = len(self.plan.cases) - standing.prompts[sets[-1].name] + len(cases)
        self.progress.total = self.progress.done + len(sets) * left * self.plan.spec.repeats
        return self.evaluator.evaluate(sets, cases, self)

    def evaluate_all(self) -> None:
        """Evaluate the sets, one model after another.

        While other models run, a set shows what its model gave last time. If that is all, it is not even loaded.
        """
        due = dict(self.sets)
        for later in chain(*by_model(self.plan.sets, self.context)[1:]):
            earlier = self.earlier.get(later.name)
            if earlier and (earlier.values, earlier.index_digest) == (later.values, later.index_digest):
                recorded = {name: getattr(earlier, name) for name in ("info", "origin", "checkpoint", "unstated")}
                self.sets[later.name] = shown = later.model_copy(update=recorded)
                if (
                    self._show_stored_outputs(shown)
                    and self.context.backends.is_unchanged(shown)
                    and self._samples_alike(shown)
                ):
                    due[later.name] = shown
        kept = due.keys() - {eval_set.name for eval_set in self.plan.sets}
        self.evaluator.evaluate([*due.values()], self.plan.cases, self, settled=kept)

    def start_model(self, sets: list[RunSet], reused: list[Output]) -> None:
        for eval_set in sets:
            if eval_set.name not in self._started:
                self._start_set(eval_set)
        for output in reused:
            self.outputs[output.set][output.place] = output
        self.commit()
        self.count(reused, is_new=False)

    def add(self, outputs: list[Output]) -> None:
        for output in outputs:
            self.context.folder.append(self.context.folder.results_file, output)
            self.outputs[output.set][output.place] = output
        self.count(outputs, is_new=True)

    def end_model(self, sets: list[RunSet]) -> None:
        is_last_model = self._started == self.sets.keys()
        self.state.phases["generation"] = is_last_model and not self.sequential
        if count := self.plan.spec.latency:
            for eval_set in sets:
                if not self.sets[eval_set.name].seconds_alone:
                    self.sets[eval_set.name] = timed(self.sets[eval_set.name], self.plan.cases, count, self.context)
        if self.measure:
            named = {eval_set.name for eval_set in self.plan.sets}
            for eval_set in sets:
                if eval_set.name in named and eval_set.uses_model and not eval_set.server:
                    self.sets[eval_set.name] = self.measure(self.sets[eval_set.name])
                    self.context.folder.update_manifest(self._manifest())
            if self.plan.spec.forgetting:
                self.state.phases["forgetting"] = is_last_model

    def commit(self) -> None:
        outputs = [output for of_set in self.outputs.values() for output in of_set.values()]
        in_use = {output.key for output in outputs}
        spare = (output for key, output in self.evaluator.cache.of_folder.items() if key not in in_use)
        folder, earlier = self.context.folder, self.plan.earlier
        folder.commit(self._manifest(), self.plan.cases, outputs, spare)
        if earlier and earlier.path != folder.path and not self.has_committed:
            for file, records in ((folder.reviews_file, earlier.reviews()), (folder.votes_file, earlier.votes())):
                if records:
                    folder.replace(file, map(as_line, records))
        if self._servers.known:
            folder.write_servers(self._servers.known)
        self.has_committed = True

    @property
    def _outputs_per_set(self) -> int:
        return len(self.plan.cases) * self.plan.spec.repeats

    def _stored_sets(self) -> dict[str, RunSet]:
        folder = self.context.folder
        return {eval_set.name: eval_set for eval_set in folder.manifest().sets} if folder.exists else {}

    def _samples_alike(self, recorded: RunSet) -> bool:
        """Whether the values that the set leaves unstated were those that the run has now."""
        shared = self.evaluator.shared_sampling
        return shared is None or samples_as(recorded, shared)

    def _start_set(self, eval_set: RunSet) -> None:
        assert eval_set.info
        earlier = self.earlier.get(eval_set.name)
        self._notes += [*check_template(eval_set, self.plan.cases), *map(Note, eval_set.info.warnings)]
        if earlier and earlier.info and earlier.info.model != eval_set.info.model:
            self._note(
                f"The set {earlier.name} was on {earlier.info.model} before. To see both models, give it another name."
            )
        if earlier and self.measure:  # so that a stop does not lose what was measured
            eval_set = eval_set.model_copy(update={"checkpoint": earlier.checkpoint})
        self.sets[eval_set.name], self.outputs[eval_set.name] = eval_set, {}
        self._started.add(eval_set.name)

    def _can_stay(self, earlier: RunSet) -> bool:
        """A set of an earlier command stays in the run, under its own model, as long as it needs no more work."""
        if not self._samples_alike(earlier):
            self._note(
                f"The earlier set {earlier.name} was sampled by its server's own defaults, so it is no longer shown. "
                "Name it again to run it as the others; its outputs are kept."
            )
            return False
        if self._show_stored_outputs(earlier):
            return True
        del self.outputs[earlier.name]
        self._note(
            f"The earlier set {earlier.name} lacks outputs for these prompts, so it is no longer shown. "
            f"Name it again{'' if earlier.chosen_on else ', with its values,'} to complete it; its outputs are kept."
        )
        return False

    def _show_stored_outputs(self, eval_set: RunSet) -> bool:
        """Take a set's stored outputs into the run, and tell whether they are all there."""
        self.outputs[eval_set.name] = {}
        if eval_set.info:
            with suppress(RequestError):  # its template does not fit these rows
                stored, _ = self.evaluator.look_up([eval_set], self.plan.cases)
                self.outputs[eval_set.name] = {output.place: output for output in stored}
        return len(self.outputs[eval_set.name]) == self._outputs_per_set

    def _note(self, text: str) -> None:
        self._notes.append(Note(text))

    def _record_ending(self, error: BaseException) -> None:
        if isinstance(error, StoppedError | KeyboardInterrupt):
            self.state.ending = "stopped"
        else:  # a foreign error's text may quote a prompt or a key
            self.state.ending = "failed"
            self.state.reason = (
                Note(error.cause, error.hint)
                if isinstance(error, HandlerError)
                else Note(f"It met a {type(error).__name__}.")
            )
        if self.has_committed:  # otherwise the folder still holds an earlier run, whole
            with suppress(StorageError):
                self.context.folder.update_manifest(
                    self.context.folder.manifest().model_copy(update={"state": self.state})
                )

    def _manifest(self) -> Manifest:
        return Manifest(
            source=self.plan.source,
            spec=self.plan.spec,
            sets=list(self.sets.values()),
            mapping=self.plan.mapping,
            scores=self.plan.scoring.infos,
            search=self.plan.search,
            state=self.state,
            sequential=self.sequential,
            train_overlap=self.plan.train_overlap,
            notes=list(dict.fromkeys(self._notes)),
            versions=_versions(),
        )


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for package in ("handler-lab", "torch", "transformers", "peft"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
