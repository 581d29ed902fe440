"""What an eval from the web may cost. Each check comes before the work that it bounds."""

import json

from evals.scorers import Scoring
from evals.scorers.judge import JudgeScorer
from evals.scorers.registry import references_of
from evals.types.cases import Case
from evals.types.records import RunSet
from evals.types.sets import count_sets
from evals.types.spec import Spec
from handler_core.prompts import characters_in
from handler_core.settings import Limits


def check_sets(spec: Spec, limits: Limits) -> None:
    """Every set holds its own copy of what is common, and of its point of the grid."""
    count = count_sets(spec.sets, spec.grid)
    point = [max(map(len, map(json.dumps, values))) for values in spec.grid.values()]
    size = count * (len(json.dumps(spec.common)) + sum(point))
    limits.enforce("max_upload_bytes", min(size, 10**18), "sets times what they have in common")
    if spec.tune:
        limits.enforce("max_web_chars", spec.prompt_budget, "prompt_budget")


def check_prompts(cases: list[Case], sets: list[RunSet], scoring: Scoring, repeats: int, limits: Limits) -> None:
    for case in cases:
        limits.enforce("max_grammar_chars", sum(map(len, references_of(case))), f"the references of case {case.id}")
    rubrics = [len(scorer.rubric) for scorer in scoring.scorers.values() if isinstance(scorer, JudgeScorer)]
    sizes: dict[str, int] = {}  # of all prompts, by recipe
    total = 0
    for eval_set in sets:
        if (key := (recipe := eval_set.recipe).model_dump_json()) not in sizes:
            texts = [recipe.system, recipe.prefill, *(part.input + part.output for part in recipe.examples)]
            limits.enforce("max_prompt_chars", sum(map(len, filter(None, texts))), f"set {eval_set.name!r}")
            sizes[key] = 0
            for case in cases:
                sizes[key] += characters_in(case.to_send(recipe))
                limits.enforce("max_web_chars", total + sizes[key], "characters in all prompts")
        parameters = len(json.dumps(eval_set.parameters)) * len(cases)
        judged = 2 * repeats * (len(rubrics) * sizes[key] + len(cases) * sum(rubrics))
        total += sizes[key] + parameters + judged
        limits.enforce("max_web_chars", total, "characters in all prompts")
