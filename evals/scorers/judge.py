"""The scorers that ask a language model. Its answers are batched, and cached in the folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from evals.context import EvalContext
from evals.scorers.asking import ask_with_room
from evals.scorers.assertions import assertions_of, passes_assertions
from evals.scorers.judge_questions import Question, meets, prefers
from evals.scorers.types import Outcome, Sample, Score, Scorer, TurnScorer, quoted
from evals.types.cases import Case, digest
from evals.types.outputs import Generated, Turn
from evals.types.progress import Progress
from evals.types.records import Judgement, RunSet
from evals.types.sets import EvalSet
from evals.types.tasks import Task
from handler_core.errors import HandlerError, RequestError
from handler_core.params import BASE
from handler_core.prompts.recipe import Recipe
from handler_core.turns.reasoning import split_reasoning

JUDGE = "judge"  # the probability that a reply meets the rubric
PAIRWISE = "pairwise"  # 1 for a win against the first set, 0 for a loss, and a half for a tie
DEFAULT_RUBRIC = "The reply is correct, and does what the user asked for."

_ALTERNATIVES = 20
_SHORT_REPLY = 2  # tokens


@dataclass(frozen=True)
class JudgeScorer(Scorer):
    """The probability that a reply meets the rubric."""

    model: EvalSet
    rubric: str

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        questions = self.questions(samples)
        verdicts = ask(self.model, (question for asked in questions for question in asked or ()), context)
        outcomes: list[Outcome] = []
        for asked in questions:
            answers = [verdicts[question] for question in asked or ()]
            judgements = [answer for answer in answers if isinstance(answer, Judgement)]
            if asked is None or len(judgements) < len(answers):
                outcomes.append(next((answer for answer in answers if isinstance(answer, RequestError)), None))
            else:
                value, reason = self.score_of([judgement.probability for judgement in judgements])
                is_from_text = any(judgement.from_text for judgement in judgements)
                outcomes.append(Score(value, f"{reason}, by its text alone" if is_from_text else reason))
        return outcomes

    def questions(self, samples: Sequence[Sample]) -> list[list[Question] | None]:
        """Return the judge's questions for each sample, or None where there is nothing to judge."""
        return [
            None if sample.output.error else [meets(self.rubric, _task(sample, samples[0].set), _reply(sample))]
            for sample in samples
        ]

    def score_of(self, probabilities: list[float]) -> tuple[float, str]:
        return probabilities[0], f"the judge says {'yes' if probabilities[0] > 0.5 else 'no'}"


class PairwiseScorer(JudgeScorer):
    """Asks in both orders, since a judge favours a position."""

    def questions(self, samples: Sequence[Sample]) -> list[list[Question] | None]:
        baseline = samples[0].set
        rivals = {
            (sample.case.id, sample.output.repeat): _reply(sample)
            for sample in samples
            if sample.set.name == baseline.name and not sample.output.error
        }
        questions: list[list[Question] | None] = []
        for sample in samples:
            reply, rival = _reply(sample), rivals.get((sample.case.id, sample.output.repeat))
            if sample.output.error or rival is None:
                questions.append(None)
            else:
                orders = [] if reply == rival else [(reply, rival), (rival, reply)]
                questions.append([prefers(self.rubric, _task(sample, baseline), *order) for order in orders])
        return questions

    def score_of(self, probabilities: list[float]) -> tuple[float, str]:
        if not probabilities:
            return 0.5, "it is the first set's reply"
        as_first, as_second = probabilities[0], 1 - probabilities[1]
        share = fmean([as_first, as_second])
        reason = f"the judge prefers it at {as_first:.0%} when it comes first, and at {as_second:.0%} when second"
        return 0.5 if abs(share - 0.5) < 1e-6 else float(share > 0.5), reason


@dataclass(frozen=True)
class RubricScorer(Scorer):
    """A row's own assertions, where some are rubrics for the judge."""

    model: EvalSet

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        questions = [
            {
                check.text: meets(check.text, sample.answers[-1].sent, _reply(sample))
                for check in assertions_of(sample.case)
                if check.needs_judge and not sample.output.error
            }
            for sample in samples
        ]
        verdicts = ask(self.model, (question for asked in questions for question in asked.values()), context)
        outcomes: list[Outcome] = []
        for sample, asked in zip(samples, questions, strict=True):
            answers = {rubric: verdicts[question] for rubric, question in asked.items()}
            judged = {rubric: answer.probability for rubric, answer in answers.items() if isinstance(answer, Judgement)}
            error = next((answer for answer in answers.values() if isinstance(answer, RequestError)), None)
            checker = TurnScorer(self.name, self.info, partial(passes_assertions, judged=judged))
            outcomes.append(error or (None if sample.output.error else checker.score_all([sample], context)[0]))
        return outcomes


def _task(sample: Sample, baseline: RunSet) -> Case:
    """The case without its set's own instructions, so that all sets are judged on one task."""
    return sample.case if sample.case.question else sample.case.under(Recipe(template=baseline.template))


def _reply(sample: Sample) -> str:
    prefill = sample.case.prefill if sample.set.prefill is None else sample.set.prefill
    return split_reasoning(prefill).answer + "\n\nthen: ".join(turn.answer_with_calls for turn in sample.output.turns)


def weights_of(judge: EvalSet, context: EvalContext) -> tuple[str | None, ...]:
    """Load the judge, and return all about it that decides its answers."""
    context.raise_if_stopped()
    info = context.servers.identified(context.backends.open(judge))
    if not info.template:
        raise RequestError(f"{info.model} has no chat template. Name a model that follows instructions.", "judge")
    return info.model, info.revision, info.precision, info.adapters.get(info.default_adapter or BASE)


def ask(
    model: EvalSet, questions: Iterable[Question], context: EvalContext
) -> dict[Question, Judgement | RequestError]:
    """The judge's answer to each question, or why there is none."""
    if not (distinct := dict.fromkeys(questions)):
        return {}
    weights = weights_of(model, context)
    by_key = {digest(weights, question.text): question for question in distinct}
    verdicts: dict[Question, Judgement | RequestError] = {
        question: context.judgements[key] for key, question in by_key.items() if key in context.judgements
    }
    progress = Progress(total=len(by_key), reused=len(verdicts), unit="judgements")

    def keep(task: Task, generated: Generated) -> None:
        question = by_key[task.key]
        if verdict := question.read(generated):
            verdicts[question] = judgement = Judgement(key=task.key, probability=verdict[0], from_text=verdict[1])
            context.keep_judgement(judgement)
            context.servers.remember(context.backends.open(model).info, task, generated)
        else:
            verdicts[question] = RequestError(
                generated.error or f"the judge gave no verdict, but {quoted(generated.text)}"
            )
        progress.made = len(verdicts) - progress.reused
        context.on_progress(progress)

    def is_enough(task: Task, generated: Generated) -> bool:
        """Trust the start of a reply only where it is the verdict, and no argument."""
        opening = generated.model_copy(
            update={"turns": [Turn(answer=" ".join(generated.turns[-1].answer.split()[:2]))]}
        )
        return bool(by_key[task.key].read(opening) and by_key[task.key].read(generated))

    due = {key: question.text for key, question in by_key.items() if question not in verdicts}
    ask_with_room(model, due, context, keep, limit=_SHORT_REPLY, is_enough=is_enough, alternatives=_ALTERNATIVES)
    if len(verdicts) > 1 and not any(isinstance(verdict, Judgement) for verdict in verdicts.values()):
        raise HandlerError(f"The judge decided nothing, so the replies have no score: {verdicts.popitem()[1]}")
    return verdicts
