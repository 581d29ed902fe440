"""Mathematical equality, through math-verify in a process of its own: it times out by signal, and sympy can hang."""

from contextlib import suppress
from pathlib import Path

from evals.scorers.statements import before_next_question
from evals.scorers.types import Answer, Score, unclear
from handler_core.errors import HandlerError, RequestError
from handler_core.worker import Worker

_SECONDS = 15
_LAST_CHARACTERS = 4000  # of a reply; its answer stands at the end
_worker = Worker(Path(__file__).with_name("symbolic_worker.py"), _SECONDS)


def same_expression(answer: Answer) -> Score | None:
    if not answer.references:
        return None
    text = before_next_question(answer.text)
    found = _worker.ask([text[-_LAST_CHARACTERS:], [reference[-_LAST_CHARACTERS:] for reference in answer.references]])
    if found is None:
        return Score(0, f"its answer could not be compared within {_SECONDS} seconds")
    is_equal, replied = found
    if is_equal is None:
        raise RequestError("the reference cannot be read as mathematics")
    return Score(float(bool(is_equal)), f"it gives {replied[:80]}") if replied else unclear("it gives no expression")


def expression_in(text: str) -> str:
    """Return the expression that a reply gives, or nothing."""
    return str((_worker.ask([before_next_question(text)[-_LAST_CHARACTERS:], []]) or [None, ""])[1])


def works() -> bool:
    with suppress(HandlerError):
        return bool((_worker.ask([r"It is $\frac{1}{2}$.", ["0.5"]]) or [False])[0])
    return False
