"""A judge reads the answer out of the replies that a scorer found unclear. It never sees the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evals.context import EvalContext
from evals.scorers.asking import ask_with_room
from evals.scorers.judge import weights_of
from evals.scorers.judge_questions import answer_in
from evals.scorers.types import Answer, Outcome, Sample, Score, Scorer, TurnScorer, mean_of_turns
from evals.types.cases import digest
from evals.types.outputs import Generated
from evals.types.records import Judgement
from evals.types.sets import EvalSet
from evals.types.tasks import Task

_SHORT_REPLY = 64  # tokens


@dataclass(frozen=True)
class RereadingScorer(Scorer):
    reader: TurnScorer
    judge: EvalSet
    classes: Sequence[str]

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        outcomes = [None if sample.output.error else self.reader.score_all([sample], context)[0] for sample in samples]
        due = {at: samples[at].answers for at, score in enumerate(outcomes) if _is_unclear(score)}
        questions = {
            self._question(answer)
            for answers in due.values()
            for answer in answers
            if _is_unclear(self.reader.score(answer))
        }
        readings = self._readings(questions, context)
        for at, answers in due.items():
            outcomes[at] = mean_of_turns([self._reread(answer, readings) for answer in answers])
        return outcomes

    def _question(self, answer: Answer) -> str:
        return answer_in(answer.sent.question, answer.text, self.classes)

    def _reread(self, answer: Answer, readings: dict[str, str]) -> Score | float | None:
        if (reading := readings.get(self._question(answer))) is not None:
            score = self.reader.score(replace(answer, text=reading))
            if isinstance(score, Score) and not score.is_unclear:
                return score._replace(reason=f"as the judge reads it, {score.reason}")
        return self.reader.score(answer)

    def _readings(self, questions: set[str], context: EvalContext) -> dict[str, str]:
        weights = weights_of(self.judge, context) if questions else None
        keys = {question: digest(weights, question) for question in sorted(questions)}

        def keep(task: Task, generated: Generated) -> None:
            if not generated.error:
                context.keep_judgement(Judgement(key=task.key, probability=0, text=generated.turns[-1].answer))
                context.servers.remember(context.backends.open(self.judge).info, task, generated)

        def has_answer(task: Task, generated: Generated) -> bool:
            return not generated.turns[-1].is_unfinished

        due = {key: question for question, key in keys.items() if key not in context.judgements}
        ask_with_room(self.judge, due, context, keep, limit=_SHORT_REPLY, is_enough=has_answer)
        return {
            question: context.judgements[key].text or "" for question, key in keys.items() if key in context.judgements
        }


def _is_unclear(score: object) -> bool:
    return isinstance(score, Score) and score.is_unclear
