"""Runs a plan into a folder, one model after another, generating only what the folder does not hold yet."""

from contextlib import suppress
from importlib import metadata
from itertools import chain

from evals.runs.context import EvalContext, OutputCache
from evals.runs.folder import RunFolder
from evals.runs.plan import Plan
from evals.runs.progress import Progress
from evals.runs.records import Manifest, Output, RunSet
from evals.runs.tasks import check_template, planned_outputs
from evals.scorers import Scoring
from handler_core.errors import RequestError


def run(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    check(plan, context)
    with context.folder.locked():
        return run_locked(plan, context, keep_other_sets=keep_other_sets)


def check(plan: Plan, context: EvalContext) -> None:
    """Fail before anything is written. Of the later models, only the names can be checked."""
    first, *later = context.by_model(plan.sets)
    for sets in later:
        context.backends.check_exists(sets[0])
    for each in context.bind(first):
        check_template(each, plan.cases)


def run_locked(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    state = _RunState(plan, context, keep_other_sets)
    for sets in context.by_model(plan.sets):
        if not context.stop.is_set():
            state.generate(context.bind(sets))
    return state.progress


def rescore(folder: RunFolder, scorers: list[str], *, run_tests: bool = False) -> None:
    with folder.locked():
        manifest, cases = folder.manifest(), folder.cases()
        scoring = Scoring.choose(scorers, cases, run_tests=run_tests, own_code=True)
        by_id, sets = {case.id: case for case in cases}, {each.name: each for each in manifest.sets}
        keys = {case.id: case.key for case in cases}
        outputs, spare = [], folder.spare_outputs()
        for output in folder.outputs():
            if output.set in sets and output.belongs_to(keys.get(output.case_id)):
                output = output.model_copy(update={"case_key": keys[output.case_id]})
                case, eval_set = by_id[output.case_id], sets[output.set]
                if not (output.error or scoring.can_score(output, scoring.continuations(case, eval_set))):
                    raise RequestError(
                        "these scores need the model: give them to `run`, which repeats no work", "scorer"
                    )
                outputs.append(scoring.apply(output, case, eval_set))
            else:
                spare.append(output)
        notes = scoring.notes + [note for note in manifest.notes if not note.startswith("Scored by")]
        spec = manifest.spec | {"scorers": scorers, "run_tests": run_tests}
        changed = {"scorers": scoring.names, "lower_is_better": scoring.lower_is_better, "notes": notes, "spec": spec}
        folder.commit(manifest.model_copy(update=changed), cases, outputs, spare)


class _RunState:
    def __init__(self, plan: Plan, context: EvalContext, keep_other_sets: bool) -> None:
        self._plan, self._context = plan, context
        self._cache = OutputCache(context, plan.scoring)
        self._notes = plan.scoring.notes + plan.notes
        self._sets: dict[str, RunSet] = {}
        self._outputs: dict[str, list[Output]] = {}
        self._earlier = {each.name: each for each in context.folder.manifest().sets} if context.folder.exists else {}
        named = {each.name: each for each in plan.sets}
        if keep_other_sets and self._earlier.keys() - named.keys():
            for name, each in self._earlier.items():
                if name in named or self._is_finished(each):
                    self._sets[name] = each
        self._sets |= named
        reused = sum(map(len, self._outputs.values()))
        self.progress = Progress(total=plan.size + reused, reused=reused)
        for each in chain(*context.by_model(plan.sets)[1:]):
            self._keep_until_loaded(each)

    def generate(self, sets: list[RunSet]) -> None:
        """`sets` are those of the model that is loaded."""
        plan, folder, progress = self._plan, self._context.folder, self.progress
        for each in sets:
            self._notes += (
                check_template(each, plan.cases)
                + (each.info.warnings if each.info else [])
                + self._note_on_new_model(each)
            )
            self._sets[each.name], self._outputs[each.name] = each, []
        planned = list(planned_outputs(plan.cases, sets, plan.spec))
        for output in self._cache.reuse(planned):
            self._outputs[output.set].append(output)
            progress.reused += 1
        self._commit()
        self._context.on_progress(progress)
        for outputs in self._cache.generate(planned):
            for output in outputs:
                folder.append(folder.results_file, output)
                self._outputs[output.set].append(output)
            progress.made += len(outputs)
            progress.tokens += outputs[0].new_tokens
            if outputs[0].error:
                progress.failed += len(outputs)
            self._context.on_progress(progress)

    def _is_finished(self, earlier: RunSet) -> bool:
        """A set of an earlier command stays in the run, under its own model, as long as it needs no more work."""
        outputs = self._stored_outputs(earlier)
        if len(outputs) < len(self._plan.cases) * self._plan.spec.repeats:
            self._notes.append(
                f"The earlier set {earlier.name} lacks outputs for these prompts, so it is no longer shown. "
                "Name it again to complete it; its outputs are kept."
            )
            return False
        self._outputs[earlier.name] = outputs
        return True

    def _keep_until_loaded(self, later: RunSet) -> None:
        """While other models run, a set shows the outputs that its model gave last time."""
        earlier = self._earlier.get(later.name)
        if earlier and earlier.values == later.values:
            self._sets[later.name] = later.model_copy(update={"info": earlier.info, "origin": earlier.origin})
            self._outputs[later.name] = self._stored_outputs(self._sets[later.name])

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

    def _commit(self) -> None:
        plan, outputs = self._plan, list(chain(*self._outputs.values()))
        manifest = Manifest(
            source=plan.source,
            spec=plan.spec.stored(),
            sets=list(self._sets.values()),
            repeats=plan.spec.repeats,
            seed=plan.spec.seed,
            scorers=plan.scoring.names,
            lower_is_better=plan.scoring.lower_is_better,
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
