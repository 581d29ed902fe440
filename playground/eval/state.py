"""One visitor's state in the Eval tab."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evals.analysis.results import Results, Show
from evals.cases import Case
from evals.runs.records import Vote
from handler_core.errors import HandlerError, RequestError
from playground.eval.jobs import EvalJob
from playground.widgets import Values, notice


@dataclass
class EvalState:
    data: Path | None = None  # the example, or a reopened run's cases; an uploaded file comes first
    source: str | None = None  # the name of that data
    added: list[Case] = field(default_factory=list)  # from the other tabs
    job: EvalJob | None = None
    results: Results | None = None
    score: str | None = None
    baseline: str | None = None
    show: Show = "all"
    page: int = 0
    opened_case: str | None = None
    pair: Vote | None = None

    def clear_view(self) -> None:
        self.score, self.baseline, self.page, self.opened_case, self.pair = None, None, 0, None, None

    def shown_results(self) -> Results:
        if self.results is None:
            raise RequestError("Run an eval first, or open an earlier one.")
        return self.results


def show_errors_in(place: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    """The handler, with its errors shown in `place`."""

    @functools.wraps(handler)
    def guarded(*arguments: Any) -> Values | Any:
        try:
            return handler(*arguments)
        except HandlerError as error:
            return {place: notice(error)}

    return guarded
