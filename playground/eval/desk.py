"""One visitor's state in the Eval tab."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evals.analysis.results import Results, Show
from evals.cases import Case
from evals.reading import PromptSet
from evals.records import Vote
from handler_core.errors import HandlerError, RequestError
from playground.eval.jobs import Job
from playground.widgets import Values, notice


@dataclass
class Desk:
    given: PromptSet | None = None  # the example, or a reopened run's; an uploaded file comes first
    added: list[Case] = field(default_factory=list)  # from the other tabs
    job: Job[Any] | None = None
    results: Results | None = None
    score: str | None = None
    baseline: str | None = None
    show: Show = "all"
    page: int = 0
    opened_case: str | None = None
    ballot: Vote | None = None

    def clear_view(self) -> None:
        self.score, self.baseline, self.page, self.opened_case, self.ballot = None, None, 0, None, None

    def shown_results(self) -> Results:
        if self.results is None:
            raise RequestError("Run an eval first, or open an earlier one.")
        return self.results


def reporting_to(place: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    """The handler, with its errors shown in `place`."""

    @functools.wraps(handler)
    def guarded(*arguments: Any) -> Values | Any:
        try:
            return handler(*arguments)
        except HandlerError as error:
            return {place: notice(error)}

    return guarded
