"""Runs a plan into a folder, one model after another, generating only what the folder does not hold yet."""

from contextlib import suppress
from importlib import metadata
from itertools import chain

from evals.runs.context import EvalContext, OutputCache
from evals.runs.judging import Judge
from evals.runs.plan import Plan
from evals.runs.progress import Progress
from evals.runs.tasks import check_template, planned_outputs
from evals.training.forgetting import Forgetting
from evals.types.cases import Case
from evals.types.records import Manifest, Output, RunSet, Sequential
from handler_core.errors import RequestError
from handler_core.wording import list_names


def run(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    check(plan, context)
    with context.folder.locked():
        return run_locked(plan, context, keep_other_sets=keep_other_sets)


def check(plan: Plan, context: EvalContext) -> None:
    """Fail before anything is written. Of the later models, only the names can be checked."""
    first, *later = context.by_model(plan.sets)
    for other in filter(None, [*(sets[0] for sets in later), plan.spec.judge_set]):
        context.backends.check_exists(other)
    for each in context.bind(first):
        check_template(each, plan.cases)


def run_locked(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    state = RunState(plan, context, keep_other_sets=keep_other_sets)
    state.show_stored_outputs()
    state.generate(plan.sets, plan.cases)
    return state.progress


class RunState:
    def __init__(self, plan: Plan, context: EvalContext, *, keep_other_sets: bool) -> None:
        self.outputs: dict[str, list[Output]] = {}  # by set
        self.sequential: Sequential | None = None
        self._plan, self._context = plan, context
        self._cache = OutputCache(context, plan.scoring)
        self._notes = plan.scoring.notes + plan.notes
        self._sets: dict[str, RunSet] = {}
        self._started: set[str] = set()
        self._earlier = {each.name: each for each in context.folder.manifest().sets} if context.folder.exists else {}
        self._judge = Judge(context, model, plan.cases) if (model := plan.spec.judge_set) else None
        self._forgetting = Forgetting(context, [*self._earlier.values()]) if plan.spec.forgetting else None
        self._arrange_sets(keep_other_sets)
        reused = sum(map(len, self.outputs.values()))
        self.progress = Progress(total=plan.size + reused, reused=reused)

    def show_stored_outputs(self) -> None:
        """While other models run, a set shows the outputs that its model gave last time."""
        for later in chain(*self._context.by_model(self._plan.sets)[1:]):
            earlier = self._earlier.get(later.name)
            if earlier and earlier.values == later.values:
                recorded = {"info": earlier.info, "origin": earlier.origin, "checkpoint": earlier.checkpoint}
                self._sets[later.name] = later.model_copy(update=recorded)
                self.outputs[later.name] = self._stored_outputs(self._sets[later.name])

    def generate(self, sets: list[RunSet], cases: list[Case]) -> None:
        """Add these outputs, one model after another, and then the judge's scores."""
        for own in self._context.by_model(sets):
            if not self._context.stop.is_set():
                recorded = [self._sets[each.name] for each in own]
                self._generate(recorded if all(map(self._needs_no_model, recorded)) else self._context.bind(own), cases)
        if self._judge:
            outputs = self._judge.scored(
                [*chain(*self.outputs.values())], [*self._sets.values()], self._plan.scoring.judged
            )
            self.outputs = {name: [each for each in outputs if each.set == name] for name in self.outputs}
            self.commit()

    def _arrange_sets(self, keep_others: bool) -> None:
        """The first of several named sets is the baseline. A lone one joins the run under the baseline that it has."""
        named = {each.name: each for each in self._plan.sets}
        others = [name for name in self._earlier if name not in named]
        kept = [name for name in others if keep_others and self._is_finished(self._earlier[name])]
        order = [*named][:1] if len(named) > 1 else []
        order += [name for name in self._earlier if name in (*named, *kept)] if kept else []
        self._sets = {name: named.get(name) or self._earlier[name] for name in [*order, *named]}
        if kept:
            baseline = next(iter(self._sets))
            self._notes.append(f"Kept from before, as they were run: {list_names(kept)}. The baseline is {baseline}.")
        if others and not keep_others:
            self._notes.append(
                f"No longer shown: {list_names(others)}. Their outputs are kept, should you name them again."
            )

    def _needs_no_model(self, recorded: RunSet) -> bool:
        is_whole = len(self.outputs.get(recorded.name, ())) == len(self._plan.cases) * self._plan.spec.repeats
        return is_whole and self._context.backends.is_unchanged(recorded)

    def _generate(self, sets: list[RunSet], cases: list[Case]) -> None:
        plan, folder, progress = self._plan, self._context.folder, self.progress
        starting = [each for each in sets if each.name not in self._started]
        for each in starting:
            self._notes += check_template(each, plan.cases) + (each.info.warnings if each.info else [])
            self._notes += self._note_on_new_model(each)
            earlier = self._earlier.get(each.name) if self._forgetting else None
            self._sets[each.name] = each.model_copy(update={"checkpoint": earlier and earlier.checkpoint})
            self.outputs[each.name] = []
            self._started.add(each.name)
        planned = list(planned_outputs(cases, sets, plan.spec))
        for output in self._cache.reuse(planned):
            self.outputs[output.set].append(output)
            progress.reused += 1
        self.commit()
        self._context.on_progress(progress)
        for outputs in self._cache.generate(planned):
            for output in outputs:
                folder.append(folder.results_file, output)
                self.outputs[output.set].append(output)
            progress.made += len(outputs)
            progress.tokens += outputs[0].new_tokens
            if outputs[0].error:
                progress.failed += len(outputs)
            self._context.on_progress(progress)
        for each in starting:
            if self._forgetting and not self._context.stop.is_set():
                self._sets[each.name] = self._forgetting.measured(each)
                self.commit()

    def _is_finished(self, earlier: RunSet) -> bool:
        """A set of an earlier command stays in the run, under its own model, as long as it needs no more work."""
        outputs = self._stored_outputs(earlier)
        if len(outputs) < len(self._plan.cases) * self._plan.spec.repeats:
            self._notes.append(
                f"The earlier set {earlier.name} lacks outputs for these prompts, so it is no longer shown. "
                "Name it again to complete it; its outputs are kept."
            )
            return False
        self.outputs[earlier.name] = outputs
        return True

    def _stored_outputs(self, eval_set: RunSet) -> list[Output]:
        if eval_set.info:
            with suppress(RequestError):  # its template does not fit these rows
                return self._cache.reuse(planned_outputs(self._plan.cases, [eval_set], self._plan.spec))
        return []

    def _note_on_new_model(self, now: RunSet) -> list[str]:
        earlier = self._earlier.get(now.name)
        if not (earlier and earlier.info and now.info and earlier.info.model != now.info.model):
            return []
        return [f"The set {now.name} was on {earlier.info.model} before. To see both models, give it another name."]

    def commit(self) -> None:
        plan, outputs = self._plan, list(chain(*self.outputs.values()))
        manifest = Manifest(
            source=plan.source,
            spec=plan.spec.stored(),
            sets=list(self._sets.values()),
            repeats=plan.spec.repeats,
            seed=plan.spec.seed,
            scorers=plan.scoring.names,
            lower_is_better=plan.scoring.lower_is_better,
            judge=plan.spec.judge or "",
            judged=[*plan.scoring.judged],
            sequential=self.sequential,
            train_overlap=plan.train_overlap,
            notes=list(dict.fromkeys(self._notes)),
            versions=_versions(),
        )
        in_use = {output.key for output in outputs}
        spare = (each for key, each in self._cache.by_key.items() if key not in in_use)
        self._context.folder.commit(manifest, plan.cases, outputs, spare)


def _versions() -> dict[str, str]:
    versions = {}
    for package in ("handler-lab", "torch", "transformers", "peft"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
