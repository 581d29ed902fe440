"""The stage after generation in which a judge scores the outputs. Its answers are batched, and cached in the folder."""

from collections.abc import Mapping
from contextlib import closing
from statistics import fmean
from typing import Any

from evals.backends import Task
from evals.runs.context import EvalContext
from evals.runs.progress import Progress
from evals.scorers import judge
from evals.scorers.judge import PAIRWISE, Question
from evals.scorers.types import Scorer, quoted
from evals.types.cases import Case, digest
from evals.types.records import Judgement, Output, RunSet
from evals.types.sets import EvalSet
from handler_core.errors import RequestError
from handler_core.params import BASE
from handler_core.prompts import Chat
from handler_core.prompts.recipe import Recipe
from handler_core.replies.reasoning import split_reasoning

_ALTERNATIVES = 20
_REPLY_TOKENS = (2, 512)  # the second is for a judge that thinks or explains before it answers


class Judge:
    def __init__(self, context: EvalContext, model: EvalSet, cases: list[Case]) -> None:
        self._context, self._model = context, model
        self._cases = {case.id: case for case in cases}
        self._stored = {
            each.key: each for folder in (*context.earlier_runs, context.folder) for each in folder.judgements()
        }
        self._answers: dict[Question, Judgement | str] = {}  # or why there is none

    def scored(self, outputs: list[Output], sets: list[RunSet], scorers: Mapping[str, Scorer]) -> list[Output]:
        """The outputs with the judge's scores. Pairs are against the first set."""
        by_name = {each.name: each for each in sets}
        baseline = {
            (each.case_id, each.repeat): each for each in outputs if each.set == sets[0].name and not each.error
        }
        asked: dict[tuple[int, str], list[Question]] = {}
        for at, output in enumerate(outputs):
            for name, scorer in () if output.error else scorers.items():
                # Without the set's own instructions, so that all sets are judged on one task.
                case = self._cases[output.case_id]
                shown = case if case.question else case.under(Recipe(template=sets[0].template))
                reply = _reply(output, case, by_name[output.set])
                if scorer.name != PAIRWISE:
                    asked[at, name] = [judge.meets(scorer.rubric, shown, reply)]
                elif first := baseline.get((output.case_id, output.repeat)):
                    pair = reply, _reply(first, case, sets[0])
                    orders = () if pair[0] == pair[1] else (pair, pair[::-1])
                    asked[at, name] = [judge.prefers(scorer.rubric, shown, *order) for order in orders]
        self._ask([each for questions in asked.values() for each in questions if each not in self._answers])
        scored = list(outputs)
        for (at, name), questions in asked.items():
            if all(each in self._answers for each in questions):
                answers = [self._answers[each] for each in questions]
                scored[at] = _with_score(scored[at], name, answers, is_pair=scorers[name].name == PAIRWISE)
        return scored

    def _ask(self, questions: list[Question]) -> None:
        if not questions or self._context.stop.is_set():
            return
        backend, folder = self._context.backends.open(self._model), self._context.folder
        info, parameters = backend.info, dict[str, Any](temperature=0)
        if not info.template:
            raise RequestError(f"{info.model} has no chat template. Name a model that follows instructions.", "judge")
        weights = info.model, info.revision, info.precision, info.adapters.get(info.default_adapter or BASE)
        waiting = {digest(weights, each.text): each for each in questions}
        progress = Progress(total=len(waiting), unit="judgements")
        for key in waiting.keys() & self._stored.keys():
            self._answers[waiting.pop(key)] = self._stored[key]
            progress.reused += 1
        for length in _REPLY_TOKENS:
            own = parameters | {"max_new_tokens": length}
            tasks = [
                Task(key, key, Chat([{"role": "user", "content": each.text}]), own, alternatives=_ALTERNATIVES)
                for key, each in waiting.items()
            ]
            results: Any = backend.generate(tasks, self._context.stop)
            with closing(results):
                for task, generated in results:
                    if verdict := waiting[task.key].read(generated):
                        answer: Any = Judgement(key=task.key, probability=verdict[0], from_text=verdict[1])
                        folder.append(folder.judgements_file, answer)
                    elif generated.finish_reason == "length" and length != _REPLY_TOKENS[-1]:
                        continue
                    else:
                        answer = generated.error or f"the judge gave no verdict, but {quoted(generated.text)}"
                    self._answers[waiting.pop(task.key)] = answer
                    progress.made += 1
                    self._context.on_progress(progress)


def _reply(output: Output, case: Case, eval_set: RunSet) -> str:
    texts = [*output.earlier_texts, output.tagged_text or output.text]
    answers = [split_reasoning(text, opened=output.starts_in_reasoning).answer for text in texts]
    return (case.prefill if eval_set.prefill is None else eval_set.prefill) + "\n\nthen: ".join(answers)


def _with_score(output: Output, name: str, answers: list[Judgement | str], *, is_pair: bool) -> Output:
    if failure := next((each for each in answers if isinstance(each, str)), None):
        return output.model_copy(update={"score_error": f"{name}: {failure}"})
    given = [each for each in answers if isinstance(each, Judgement)]
    if not is_pair:
        value = given[0].probability
        reason = f"the judge says {'yes' if value > 0.5 else 'no'}"
    elif not given:
        value, reason = 0.5, "it is the first set's reply"
    else:
        shares = given[0].probability, 1 - given[1].probability
        value = 0.5 if abs(fmean(shares) - 0.5) < 1e-6 else float(fmean(shares) > 0.5)
        reason = "the judge prefers it at {:.0%} when it comes first, and at {:.0%} when second".format(*shares)
    if any(each.from_text for each in given):
        reason += ", by its text alone"
    return output.model_copy(
        update={"scores": {name: value} | output.scores, "reasons": output.reasons | {name: reason}}
    )
