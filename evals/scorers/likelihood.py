"""Scores from the model's own probabilities. They need no reply."""

from evals.datasets.choices import is_shown
from evals.scorers.types import Answer, Score, Scorer, TurnScorer
from evals.types.cases import LETTERS, Case
from evals.types.records import ScoreInfo
from evals.types.tasks import Continuation
from handler_core.errors import RequestError


def loss() -> Scorer:
    def continuations(case: Case, sent: Case) -> list[Continuation]:
        references = case.file_references or case.references  # a review must not need the model
        if not references:
            return []
        if case.options:
            return [_options(case, sent, "")[LETTERS.index(references[0])]._replace(ends_turn=True)]
        return [Continuation(references[0].removeprefix(sent.prefill), ends_turn=True)]

    def score(answer: Answer) -> Score | None:
        return next((Score(-logprob / count, f"over {count} tokens") for logprob, count in answer.likelihoods), None)

    info = ScoreInfo(evidence="likelihood", lower_is_better=True, aggregate="perplexity")
    return TurnScorer("loss", info, score, continuations=continuations)


def choice_logprob(argument: str) -> Scorer:
    """Pick the option whose tokens have the highest sum of logprobs, as lm-evaluation-harness's `acc` does."""
    if argument not in ("", "letter", "text"):
        raise RequestError("write choice_logprob, choice_logprob:letter or choice_logprob:text", "scorer")

    def score(answer: Answer) -> Score | None:
        if not answer.likelihoods:
            return None
        logprobs = [logprob for logprob, _ in answer.likelihoods]
        letter = LETTERS[logprobs.index(max(logprobs))]
        return Score(
            float(letter in answer.references), f"the likeliest is {letter}, at a logprob of {max(logprobs):.2f}"
        )

    def continuations(case: Case, sent: Case) -> list[Continuation]:
        return _options(case, sent, argument) if case.references else []

    return TurnScorer(
        "choice_logprob", ScoreInfo(evidence="class"), score, version=argument, continuations=continuations
    )


def _options(case: Case, sent: Case, form: str) -> list[Continuation]:
    """Return the options' letters where the prompt shows them lettered, and otherwise their texts."""
    as_letters = form == "letter" or (not form and is_shown(case.options, sent.question))
    return [
        Continuation(sent.space_before_answer + option) for option in (case.letters if as_letters else case.options)
    ]
