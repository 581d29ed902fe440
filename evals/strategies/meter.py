"""What a search has spent, and what it has found."""

from typing import Any, NamedTuple

from evals.context import EvalContext
from evals.runs.evaluator import Recorder
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.progress import Progress
from evals.types.records import RunSet
from evals.types.spec import SEARCH_BUDGET
from handler_core.errors import RequestError
from handler_core.wording import Hint

MIN_CASES = 8
CONFIRMING_SHARE = 0.3  # of the budget


class Winner(NamedTuple):
    set: RunSet
    description: str
    trials: list[dict[str, Any]]
    parts: list[dict[str, Any]]
    notes: list[Note]


class TokenMeter(Recorder):
    """Counts each output's tokens once. Reused ones count too, so that a resumed search repeats itself."""

    def __init__(self, context: EvalContext, budget: int | None) -> None:
        self.budget = budget or SEARCH_BUDGET
        super().__init__(context, Progress(total=self.budget, unit="tokens", is_budget=True))
        self.prompt_tokens = 0  # that were computed, and not taken from the prefix cache
        self._counted: set[str] = set()

    @property
    def spent(self) -> int:
        return self.progress.done

    @property
    def tokens_per_output(self) -> float:
        return max(1.0, self.spent / max(len(self._counted), 1))

    @staticmethod
    def too_small(least: float) -> RequestError:
        enough = int(round(least, -2)) + 100
        return RequestError(
            f"is too small for these prompts, which need at least {enough:,} tokens",
            "budget",
            Hint("Raise it", "budget", (enough,)),
        )

    def count(self, outputs: list[Output], *, is_new: bool) -> None:
        uncounted = {output.key: output for output in outputs if not output.error and output.key not in self._counted}
        self._counted.update(uncounted)
        self.prompt_tokens += sum(output.prompt_tokens - output.cached_tokens for output in uncounted.values())
        tokens = sum(output.new_tokens for output in uncounted.values())
        if is_new:
            self.progress.made = self.progress.tokens = self.progress.made + tokens
        else:
            self.progress.reused += tokens
        self.context.on_progress(self.progress)
