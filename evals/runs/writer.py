"""Keeps a run's folder up to date while a strategy works: its sets, its outputs, its notes and its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from itertools import chain
from typing import Any

from evals.context import EvalContext, StoppedError
from evals.runs.evaluator import Evaluator, OutputCache, Recorder, by_model, with_model
from evals.runs.latency import timed
from evals.runs.plan import Plan
from evals.runs.tasks import check_template, planned_outputs
from evals.runs.unstated import samples_as, sampling_defaults
from evals.store.folder import StorageError, as_line
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.outputs import Output, Place
from evals.types.progress import Progress
from evals.types.records import Manifest, Phase, RunSet, RunState, Sequential, Server
from handler_core.errors import HandlerError, RequestError
from handler_core.wording import list_names


class RunWriter(Recorder):
    """Use it inside `opened`, which holds the folder and records how the run ends."""

    def __init__(self, plan: Plan, context: EvalContext) -> None:
        super().__init__(context, Progress())
        self.plan = plan
        self.sequential: Sequential | None = None
        self.measure: Callable[[RunSet], RunSet] | None = None  # adds to a set while its model is loaded
        self._has_committed = False

    @contextmanager
    def opened(self, *first_phases: Phase, keep_other_sets: bool = False) -> Iterator[None]:
        plan, folder = self.plan, self.context.folder
        phases: list[Phase] = [*first_phases, "generation"]
        phases += ["forgetting"] if plan.spec.forgetting else []
        phases += ["scoring"] if plan.scoring.loads_model else []
        self.state = RunState(phases=dict.fromkeys(phases, False))
        self.earlier = {eval_set.name: eval_set for eval_set in folder.manifest().sets} if folder.exists else {}
        self._recall_servers()
        shared_sampling = self._check_models(keep_other_sets)

        with folder.locked():
            self.earlier = {eval_set.name: eval_set for eval_set in folder.manifest().sets} if folder.exists else {}
            self.evaluator = Evaluator(
                self.context,
                OutputCache(self.context),
                plan.scoring,
                plan.spec.repeats,
                plan.spec.seed,
                shared_sampling=shared_sampling,
            )
            self.context.reviews.update({review.case_key: review.references or [] for review in plan.reviews})
            self.start_over(
                plan if plan.spec.tune else self._with_searched(plan, keep_other_sets), keep_other_sets=keep_other_sets
            )
            try:
                yield
            except BaseException as error:
                self._record_ending(error)
                raise
            self.state.phases = dict.fromkeys(phases, True)
            self.commit()

    def start_over(self, plan: Plan, *, keep_other_sets: bool = False) -> None:
        """The first of several named sets is the baseline. A lone one joins the run under the baseline that it has."""
        self.plan, self._notes = plan, plan.scoring.notes + plan.notes
        self.outputs: dict[str, dict[Place, Output]] = {}  # by set
        self._started: set[str] = set()
        named = {eval_set.name: eval_set for eval_set in plan.sets}
        others = [name for name in self.earlier if name not in named]
        kept = [name for name in others if keep_other_sets and self._can_stay(self.earlier[name])]
        order = [*named][:1] if len(named) > 1 else []
        order += [name for name in self.earlier if name in (*named, *kept)] if kept else []
        self.sets = {name: named.get(name) or self.earlier[name] for name in [*order, *named]}
        self.progress = Progress(total=len(self.sets) * self._outputs_per_set)
        if kept and not plan.spec.compares_checkpoints:
            self._note(
                f"Kept from before, as they were run: {list_names(kept)}. The baseline is {next(iter(self.sets))}."
            )
        if others and not keep_other_sets:
            self._note(f"No longer shown: {list_names(others)}. Their outputs are kept, should you name them again.")

    def evaluate(self, sets: list[RunSet], cases: list[Case]) -> None:
        """Add these outputs to the run."""
        self.evaluator.evaluate(sets, cases, self)

    def evaluate_all(self) -> None:
        """While other models run, a set shows what its model gave last time. If that is all, it is not even loaded."""
        due = dict(self.sets)
        for later in chain(*by_model(self.plan.sets, self.context)[1:]):
            earlier = self.earlier.get(later.name)
            if earlier and earlier.values == later.values:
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
                if eval_set.name in named:
                    self.sets[eval_set.name] = self.measure(self.sets[eval_set.name])
                    self.context.folder.update_manifest(self._manifest())
            if self.plan.spec.forgetting:
                self.state.phases["forgetting"] = is_last_model

    def commit(self) -> None:
        outputs = [output for of_set in self.outputs.values() for output in of_set.values()]
        in_use = {output.key for output in outputs}
        spare = (output for key, output in self.evaluator.cache.of_folder.items() if key not in in_use)
        self.context.folder.commit(self._manifest(), self.plan.cases, outputs, spare)
        if self.plan.reviews and not self._has_committed:
            self.context.folder.replace(self.context.folder.reviews_file, map(as_line, self.plan.reviews))
        if self.context.servers.known:
            self.context.folder.write_servers(self.context.servers.known)
        self._has_committed = True

    @property
    def _outputs_per_set(self) -> int:
        return len(self.plan.cases) * self.plan.spec.repeats

    def _recall_servers(self) -> None:
        """Before format 4, a run kept no samples of a server's replies, so they are taken from its outputs."""
        log, folder = self.context.servers, self.context.folder
        served = [
            each
            for each in self.earlier.values()
            if each.origin.endpoint and each.info and each.info.model not in log.known
        ]
        if not served:
            return
        manifest, outputs = folder.manifest(), {output.key: output for output in folder.outputs()}
        for planned in planned_outputs(folder.cases(), served, manifest.repeats, manifest.seed):
            if (info := planned.set.info) and (output := outputs.get(planned.task.key)):
                log.known.setdefault(info.model, Server(revision=info.revision))
                log.offer(info.model, planned.task, output, next(iter(output.scores.values()), 1))

    def _with_searched(self, plan: Plan, keep_other_sets: bool) -> Plan:
        """A set that has the name or the values of a search's winner is that winner."""
        winners = [eval_set for eval_set in self.earlier.values() if eval_set.chosen_on]

        def chosen_on(eval_set: RunSet) -> list[str]:
            own = eval_set.recipe, eval_set.parameters
            alike = (each for each in winners if each.name == eval_set.name or (each.recipe, each.parameters) == own)
            return [row for winner in alike for row in winner.chosen_on]

        if not winners:
            return plan
        sets = [eval_set.model_copy(update={"chosen_on": chosen_on(eval_set)}) for eval_set in plan.sets]
        kept = [winner for winner in winners if keep_other_sets and not self.evaluator.look_up([winner], plan.cases)[1]]
        return replace(plan, sets=sets).with_searched(
            {row for eval_set in (*sets, *kept) for row in eval_set.chosen_on}
        )

    def _samples_alike(self, recorded: RunSet) -> bool:
        """Whether the values that the set leaves unstated were those that the run has now."""
        shared = self.evaluator.shared_sampling
        return shared is None or samples_as(recorded, shared)

    def _check_models(self, keep_other_sets: bool) -> dict[str, Any] | None:
        """Fail before anything is written. Of the later models, only the names can be checked.

        Where the run has several models, returns the sampling values that they share: those of its first local one.
        """
        first, *later = by_model(self.plan.sets, self.context)
        for eval_set in filter(
            None, [*(sets[0] for sets in later), self.plan.spec.judge_set, self.plan.spec.proposer_set]
        ):
            if not eval_set.replies:
                self.context.backends.check_exists(eval_set)
        named = {eval_set.name for eval_set in self.plan.sets}
        kept = [each for each in self.earlier.values() if keep_other_sets and each.name not in named and each.info]
        kept = [eval_set for eval_set in kept if not eval_set.replies]
        generating = [sets for sets in (first, *later) if not sets[0].replies]
        local = next((sets[0] for sets in generating if not self.context.backends.is_server(sets[0])), None)
        reference = next((eval_set for eval_set in kept if not eval_set.origin.endpoint or eval_set.unstated), None)
        reference = reference or (local and with_model(local, self.context))
        bound = [with_model(eval_set, self.context) for eval_set in first]
        for eval_set in bound:
            check_template(eval_set, self.plan.cases)
        models = {eval_set.info.model for eval_set in (*kept, *bound) if eval_set.info and not eval_set.replies}
        return (
            sampling_defaults(reference)
            if len(generating) > 1 or len(models) > 1 or (kept and bound[0].replies)
            else None
        )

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
            "Name it again to complete it; its outputs are kept."
        )
        return False

    def _show_stored_outputs(self, eval_set: RunSet) -> bool:
        """Returns whether they are all there."""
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
        if self._has_committed:  # otherwise the folder still holds an earlier run, whole
            with suppress(StorageError):
                self.context.folder.update_manifest(
                    self.context.folder.manifest().model_copy(update={"state": self.state})
                )

    def _manifest(self) -> Manifest:
        spec = self.plan.spec
        return Manifest(
            source=self.plan.source,
            spec=spec.stored(),
            sets=list(self.sets.values()),
            mapping=self.plan.mapping,
            repeats=spec.repeats,
            seed=spec.seed,
            scores=self.plan.scoring.infos,
            judge=spec.judge or "",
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
