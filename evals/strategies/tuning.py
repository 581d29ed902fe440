"""Searches for a better set within a budget of tokens, then tests the winner on prompts that it never saw.

The search is seeded and every output is stored by its key. So a tuning that was stopped resumes by starting again.
"""

import json
import random
from dataclasses import replace
from functools import partial

from evals.analysis.results import Results
from evals.analysis.verdicts import Verdict, within
from evals.datasets.clusters import ONLY_EQUAL_INPUTS
from evals.runs.plan import Plan
from evals.runs.writer import RunWriter
from evals.store.folder import RunFolder, case_line
from evals.strategies.meter import MIN_CASES, TokenMeter
from evals.strategies.parameter_search import ParameterSearch
from evals.strategies.recipe_search import RecipeSearch
from evals.strategies.space import distributions
from evals.types.cases import Case, digest
from evals.types.notes import Note
from evals.types.records import TUNED
from evals.types.spec import Tune
from handler_core.errors import RequestError
from handler_core.wording import Hint, counted


def tune(run: RunWriter) -> None:
    """The plan's first set is the baseline, which candidates start from."""
    folder = run.context.folder
    options, notes = _with_search(run.plan, folder)
    run.plan = plan = _for_tuning(replace(run.plan, notes=[*run.plan.notes, *notes]), options)
    is_recipe = options.search == "recipe"
    searched, held_back = _halves(plan, without_repeats=is_recipe)
    if len(searched) + len(held_back) < MIN_CASES:
        raise RequestError(f"Tuning needs at least {MIN_CASES} prompts that differ, half of which it holds back.")
    if (count := len({*plan.clusters.values()})) < MIN_CASES // 2:
        raise RequestError(
            f"Tuning holds back whole clusters, and these rows make only {count}.",
            hint=Hint("If rows that share a passage are independent, say so", "cluster", (ONLY_EQUAL_INPUTS,)),
        )
    if repeated := len(plan.cases) - len(searched) - len(held_back):
        plan.notes.append(Note(f"Left out for repeating an earlier prompt: {counted(repeated, 'row')}."))

    with run.opened("search"):
        meter = TokenMeter(run.context, options.budget)
        search = RecipeSearch(run, meter, options) if is_recipe else ParameterSearch(run, meter, options)
        store_cases = partial(folder.replace, folder.tuning_cases_file, [*map(case_line, plan.cases)])
        if not (folder.exists and Results(folder).is_finished):  # a finished run stays until there is a better one
            store_cases()
            run.commit()
        winner, description = search.find(searched, len(held_back))
        chosen_on = [case.row_identity for case in searched]
        winner = winner.model_copy(update={"name": TUNED, "info": None, "chosen_on": chosen_on})
        run.state.phases["search"] = True

        affordable = max(int((options.budget - meter.spent) / meter.tokens_per_output / 2), MIN_CASES // 2)
        note = Note("These prompts were held back from the search that chose the tuned set.")
        run.start_over(
            replace(plan, cases=held_back[:affordable], sets=[*plan.sets, winner], notes=[*plan.notes, note])
        )
        store_cases()
        run.evaluate_all()
        run.commit()
        results = Results(folder)
        confirming = {output.key: output for output in results.outputs}.values()
        tokens = meter.spent + sum(output.new_tokens for output in confirming)
        prompt_tokens = meter.prompt_tokens + sum(output.prompt_tokens - output.cached_tokens for output in confirming)
        candidates = len({json.dumps(trial["values"]) for trial in search.trials})
        prompts = f" and {prompt_tokens:,} computed prompt tokens" if is_recipe else ""
        found = f"{description} ({counted(candidates, 'candidate')}, {tokens:,} tokens{prompts})"
        conclusion = _conclusion(within(results)[0], found, is_recipe)
        record = {"conclusion": conclusion, "budget": options.budget, "tokens": tokens, "prompt_tokens": prompt_tokens}
        record |= {"parts": search.parts, "trials": search.trials, "scores_digest": results.scores_digest}
        folder.replace(folder.tuning_file, [json.dumps(record, indent=2), "\n"])


def _halves(plan: Plan, *, without_repeats: bool) -> tuple[list[Case], list[Case]]:
    """Split the cases into those that are searched on and those that are held back. No cluster is in both."""
    first: dict[str, Case] = {}
    for case in plan.cases:
        prompt = digest(case.under(plan.sets[0].recipe).transcript, case.tools) if without_repeats else case.id
        first.setdefault(prompt, case)
    shuffled = random.Random(plan.spec.seed).sample([*first.values()], len(first))
    clusters = [*dict.fromkeys(plan.clusters[case.id] for case in shuffled)]
    searched = {*clusters[: len(clusters) // 2]}
    return (
        [case for case in shuffled if plan.clusters[case.id] in searched],
        [case for case in shuffled if plan.clusters[case.id] not in searched],
    )


def _conclusion(verdict: Verdict, found: str, is_recipe: bool) -> str:
    if verdict.outcome == "better":
        what = "a better prompt" if is_recipe else "better parameters"
        return f"Found {what}, confirmed on prompts that the search never saw: {found}."
    return f"Nothing beat the baseline on prompts that the search never saw. Its best try was {found}."


def _with_search(plan: Plan, folder: RunFolder) -> tuple[Tune, list[Note]]:
    """The notes say why the recipe is not searched, where the user did not choose so."""
    options = plan.spec.tune
    assert options
    distributions(options.space)  # a bad one is refused before a model loads
    if options.search or options.space:
        search, reason = options.search or "parameters", ""
    elif not _has_references(plan.cases):
        search, reason = "parameters", "most rows have no reference"
    elif _chose_parameters(folder) and not plan.spec.proposer:
        search, reason = "parameters", "this run's tuning began so. A new run would search the prompt"
    else:
        search, reason = "recipe", ""
    if search == "recipe" and (options.space or not _has_references(plan.cases)):
        raise RequestError("a recipe is searched on rows with references, and without a space", "search")
    if search != "recipe" and plan.spec.proposer:
        raise RequestError("needs rows with references, and no space", "proposer")
    notes = [Note(f"Only the decoding parameters are searched, since {reason}.")] if reason else []
    return options.model_copy(update={"search": search}), notes


def _chose_parameters(folder: RunFolder) -> bool:
    """Its tuning could have searched the recipe, and did not. Earlier releases never did, and do not say so."""
    earlier = folder.manifest().spec.get("tune") if folder.exists else None
    if not earlier or earlier.get("space") or earlier.get("search") == "recipe":
        return False
    return _has_references(folder.all_cases())


def _has_references(cases: list[Case]) -> bool:
    return 2 * sum(bool(case.references) for case in cases) > len(cases)


def _for_tuning(plan: Plan, options: Tune) -> Plan:
    if not plan.scoring.needs_text:
        raise RequestError("a tuning's budget is in generated tokens, so add a scorer that reads the replies", "scorer")
    if plan.scoring.infos[plan.scoring.deciding].evidence == "preference":
        raise RequestError("a tuning needs a score of each reply by itself: use judge:RUBRIC", "scorer")
    if plan.sets[0].name == TUNED:
        raise RequestError(f"The winner will be named {TUNED!r}; give the baseline another name.")
    plan = replace(plan, train_overlap={id: how for id, how in plan.train_overlap.items() if how != "searched"})
    notes = list(plan.notes)
    if len(plan.sets) > 1:
        notes.append(Note(f"Tuning starts from {plan.sets[0].name} alone; the other sets were not run."))
    if plan.spec.repeats > 1:
        notes.append(Note("A tuning samples each prompt once, so repeats was not used."))
    return replace(
        plan, sets=plan.sets[:1], spec=plan.spec.model_copy(update={"repeats": 1, "tune": options}), notes=notes
    )
