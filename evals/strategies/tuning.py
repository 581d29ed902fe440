"""Searches for a better set within a budget of tokens. Its winner is then tested on prompts that it never saw.

The search is seeded and every output is stored by its key. So a tuning that was stopped resumes by starting again.
"""

import json
import random
from dataclasses import dataclass, replace
from typing import Any

from evals.datasets.clusters import ONLY_EQUAL_INPUTS
from evals.floor.indexer import Indexer
from evals.runs.evaluator import Evaluator
from evals.runs.plan import Plan
from evals.strategies.meter import MIN_CASES, TokenMeter, Winner
from evals.strategies.recipe_search import RecipeSearch
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.records import TUNED, Overlap, Tuning
from evals.types.sets import NO_LLM, sent_fields
from handler_core.errors import RequestError
from handler_core.extras import require
from handler_core.wording import Hint, counted


@dataclass(frozen=True)
class Found:
    confirmation: Plan  # the baseline and the winner, on the rows that were held back
    winner: Winner
    meter: TokenMeter

    def record(self, confirming: list[Output]) -> Tuning:
        distinct = {output.key: output for output in confirming}.values()
        tokens = self.meter.spent + sum(output.new_tokens for output in distinct)
        prompt_tokens = self.meter.prompt_tokens + sum(
            output.prompt_tokens - output.cached_tokens for output in distinct
        )
        candidates = counted(len({json.dumps(trial["values"]) for trial in self.winner.trials}), "candidate")
        prompts = f" and {prompt_tokens:,} computed prompt tokens" if self.confirmation.search == "recipe" else ""
        return Tuning(
            winner=f"{self.winner.description} ({candidates}, {tokens:,} tokens{prompts})",
            budget=self.meter.budget,
            tokens=tokens,
            prompt_tokens=prompt_tokens,
            parts=self.winner.parts,
            trials=self.winner.trials,
        )


def prepared(plan: Plan) -> Plan:
    """Check that the plan can be tuned, and choose what to search. Its first set is the baseline."""
    spec, notes = plan.spec, [*plan.notes]
    has_references = 2 * sum(bool(case.references) for case in plan.cases) > len(plan.cases)
    search = spec.search or ("recipe" if has_references and not spec.space else "parameters")
    if search == "recipe" and (spec.space or not has_references):
        raise RequestError("a recipe is searched on rows with references, and without a space", "search")
    if search != "recipe" and spec.proposer:
        raise RequestError("needs rows with references, and no space", "proposer")
    if not plan.scoring.needs_text:
        raise RequestError("a tuning's budget is in generated tokens, so add a scorer that reads the replies", "scorer")
    if plan.scoring.infos[plan.scoring.deciding].evidence == "preference":
        raise RequestError("a tuning needs a score of each reply by itself: use judge:RUBRIC", "scorer")
    if plan.sets[0].is_floor:
        raise RequestError(f"A tuning adds {NO_LLM} by itself, and starts from a set with a language model.")
    if plan.sets[0].name == TUNED:
        raise RequestError(f"The winner will be named {TUNED!r}; give the baseline another name.")
    if search == "parameters":
        require("optuna", "search", "A search of parameters")
        from evals.strategies.space import distributions

        distributions(spec.space)  # a bad one is refused before a model loads
    if search == "parameters" and not spec.space:
        hint = Hint("Search the prompt", "search", ("recipe",)) if has_references else None
        notes.append(
            Note(
                f"Only the decoding parameters are searched{'' if hint else ', since most rows have no reference'}.",
                hint,
            )
        )
    if len(plan.sets) > 1:
        notes.append(Note(f"Tuning starts from {plan.sets[0].name} alone; the other sets were not run."))
    if spec.repeats > 1:
        notes.append(Note("A tuning samples each prompt once, so repeats was not used."))

    trained: dict[str, Overlap] = {id: how for id, how in plan.train_overlap.items() if how != "searched"}
    plan = replace(
        plan, sets=plan.sets[:1], spec=spec.model_copy(update={"repeats": 1}), search=search, train_overlap=trained
    )
    if (count := sum(map(len, _halves(plan)))) < MIN_CASES:
        raise RequestError(f"Tuning needs at least {MIN_CASES} prompts that differ, half of which it holds back.")
    if (clusters := len({*plan.clusters.values()})) < MIN_CASES // 2:
        hint = Hint("If rows that share a passage are independent, say so", "cluster", (ONLY_EQUAL_INPUTS,))
        raise RequestError(f"Tuning holds back whole clusters, and these rows make only {clusters}.", hint=hint)
    if repeated := len(plan.cases) - count:
        notes.append(Note(f"Left out for repeating an earlier prompt: {counted(repeated, 'row')}."))
    return replace(plan, notes=notes)


def search(plan: Plan, evaluator: Evaluator) -> Found:
    searched, held_back = _halves(plan)
    if not plan.indexer:
        indexer = Indexer(searched, held_back, plan.mapping.classes, plan.spec.embedder, is_own_file=True)
        plan = replace(plan, indexer=indexer)
    meter = TokenMeter(evaluator.context, plan.spec.budget)
    kind = RecipeSearch if plan.search == "recipe" else _parameter_search()
    winner = kind(plan, replace(evaluator, scoring=plan.scoring.for_search()), meter).find(searched, len(held_back))

    fields = sent_fields([*plan.sets, winner.set])
    seen = {"chosen_on": [case.identity(fields) for case in searched]}
    tuned = winner.set.model_copy(update={"name": TUNED, "info": None} | seen)
    affordable = max(int((meter.budget - meter.spent) / meter.tokens_per_output / 2), MIN_CASES // 2)
    notes = [*plan.notes, *winner.notes, Note("These prompts were held back from the search that chose the tuned set.")]
    confirmation = replace(plan, cases=held_back[:affordable], sets=[*plan.sets, tuned], notes=notes).with_floor()
    sets = [each.model_copy(update=seen) if each.is_floor and not plan.trained else each for each in confirmation.sets]
    return Found(replace(confirmation, sets=sets), winner, meter)


def _parameter_search() -> Any:
    from evals.strategies.parameter_search import ParameterSearch  # it imports Optuna, which is an extra

    return ParameterSearch


def _halves(plan: Plan) -> tuple[list[Case], list[Case]]:
    """Split the cases into those that are searched on and those that are held back. No cluster is in both."""
    first: dict[str, Case] = {}
    for case in plan.cases:
        first.setdefault(case.under(plan.sets[0].recipe).identity() if plan.search == "recipe" else case.id, case)
    shuffled = random.Random(plan.spec.seed).sample([*first.values()], len(first))
    clusters = [*dict.fromkeys(plan.clusters[case.id] for case in shuffled)]
    searched = {*clusters[: len(clusters) // 2]}
    return (
        [case for case in shuffled if plan.clusters[case.id] in searched],
        [case for case in shuffled if plan.clusters[case.id] not in searched],
    )
