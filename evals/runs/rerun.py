"""What a run takes over from an earlier one: from the folder's own, or from the one that the Eval tab edits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evals.runs.plan import Plan, make_plan
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.store.guard import check_inputs
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.options import OPTIONS, READING
from evals.types.records import Overlap, decisions, reviewed
from evals.types.sets import sent_fields
from evals.types.spec import WEB_OPTIONS, Spec
from handler_core.errors import RequestError
from handler_core.settings import Settings
from handler_core.wording import Hint, counted


def plan_in_folder(spec: Spec, folder: RunFolder) -> Plan:
    """Plan a run that goes on in this folder. Where the spec names no scorer, dtype or search, the folder's stay."""
    check_inputs(folder, spec.input_files)
    if not folder.exists:
        return make_plan(spec, spec.settings())
    earlier = StoredRun(folder)
    spec = _in_recorded_dtype(spec, earlier)
    if spec.tune and not (spec.search or spec.space or spec.proposer):
        spec = spec.model_copy(update={"search": earlier.spec.search})
    # A search's winner that is named without values keeps its recipe, which nobody could type.
    found = [each for each in earlier.sets if each.chosen_on and spec.sets.get(each.name) == {} and not spec.tune]
    values = {each.name: each.values_on(each.info.model if each.info else "") for each in found}
    spec = spec.model_copy(update={"sets": spec.sets | values})
    planned = partial(make_plan, settings=spec.settings(), indexed=found)
    if spec.scorers:
        return _taking_over(planned(spec), earlier)
    try:
        kept = spec.model_copy(update={"scorers": earlier.scorer_specs})
        return _taking_over(planned(kept, earlier=earlier.manifest), earlier)
    except RequestError as error:
        if error.field != "scorer":
            raise
    plan, names = planned(spec), ", ".join(earlier.scorer_specs or earlier.scores)
    note = Note(f"The run was scored by {names} before.", Hint("To keep that, name them again", "scorers"))
    return _taking_over(replace(plan, notes=[*plan.notes, note]), earlier)


def options_of(run: StoredRun, loaded_model: str) -> dict[str, Any]:
    """Return the options that make this run again from its own rows, as far as the web may give them."""
    names = {name for name, option in OPTIONS.items() if option.group != READING} & WEB_OPTIONS - {"grid", "common"}
    sets = {eval_set.name: eval_set.values_on(loaded_model) for eval_set in run.sets}
    return run.spec.model_dump(include=names, exclude_defaults=True) | {"sets": sets}


def plan_on_rows_of(run: StoredRun, options: dict[str, Any], settings: Settings, added: Sequence[Case] = ()) -> Plan:
    """Plan a run from the web on an earlier run's rows. They are read anew only if a column is picked."""
    mapping, reference = run.manifest.mapping, options.get("reference_field")
    is_read_anew = bool(options.get("prompt_field") or reference)
    kept = mapping.model_dump(include={"prompt", "reference", "labels", "sequence", "record"}) if is_read_anew else {}
    classes = mapping.classes if not reference or [reference] == mapping.answer_paths else []
    spec = Spec.from_web(str(run.all_cases_file), options | {"mapping": kept | {"classes": classes}})
    has_same_scorers = spec.scorers == run.spec.scorers
    plan = make_plan(
        spec,
        settings,
        from_web=True,
        added=added,
        source=run.manifest.source,
        earlier=run.manifest if has_same_scorers else None,
        indexed=run.sets,
    )
    plan = replace(plan, mapping=plan.mapping if is_read_anew else mapping, train_overlap=run.manifest.train_overlap)
    return _taking_over(plan.with_searched(row for eval_set in run.sets for row in eval_set.chosen_on), run)


def _taking_over(plan: Plan, earlier: StoredRun) -> Plan:
    """Give the rows their reviews, seeds and training overlap, and a search's winner the rows that chose it."""
    reviews, notes = earlier.folder.reviews(), plan.notes
    if (decided := len(decisions(earlier.all_cases, reviews))) > (kept := len(decisions(plan.cases, reviews))):
        notes = [
            *notes,
            Note(
                f"{kept:,} of the review's {counted(decided, 'decision')} apply. The other rows have changed or gone."
            ),
        ]

    sets = []
    for eval_set in plan.sets:
        own = eval_set.recipe, eval_set.parameters
        alike = (
            other for other in earlier.sets if other.name == eval_set.name or (other.recipe, other.parameters) == own
        )
        sets.append(eval_set.model_copy(update={"chosen_on": [row for other in alike for row in other.chosen_on]}))
    cases = reviewed(_with_seeds(plan, earlier), reviews)
    overlap = plan.train_overlap if plan.trained else _trained_before(plan, earlier) | plan.train_overlap
    return replace(plan, cases=cases, sets=sets, notes=notes, train_overlap=overlap, earlier=earlier.folder)


def _trained_before(plan: Plan, earlier: StoredRun) -> dict[str, Overlap]:
    """Find the rows that the earlier run saw in the training data. Leaving out `train` does not make them unseen."""
    fields, seen = sent_fields(earlier.sets), earlier.manifest.train_overlap
    by_identity = {
        case.identity(fields): seen[id] for id, case in earlier.cases.items() if seen.get(id, "searched") != "searched"
    }
    return {case.id: how for case in plan.cases if by_identity and (how := by_identity.get(case.identity(fields)))}


def _with_seeds(plan: Plan, earlier: StoredRun) -> list[Case]:
    """A row without an id of its own is seeded by the place where it first stood."""
    if plan.mapping.id:
        return plan.cases
    fields, names = sent_fields(earlier.sets), defaultdict(list)
    for case in reversed(earlier.all_cases):
        names[case.identity(fields)].append(case.seed_name or case.id)
    seeded = ((case, (names[case.identity(fields)] or [case.id]).pop()) for case in plan.cases)
    return [case if name == case.id else case.model_copy(update={"seed_name": name}) for case, name in seeded]


def _in_recorded_dtype(spec: Spec, earlier: StoredRun) -> Spec:
    """Keep the earlier run's dtype. `auto` depends on the machine, and another dtype would repeat all the work."""
    settings = spec.settings()
    if settings.dtype != "auto" or spec.endpoint:
        return spec
    models = {eval_set.model or settings.model for eval_set in spec.all_sets}
    recorded = {eval_set.info.dtype for eval_set in earlier.sets if eval_set.info and eval_set.info.model in models}
    return spec.model_copy(update={"dtype": recorded.pop()}) if len(recorded) == 1 else spec
