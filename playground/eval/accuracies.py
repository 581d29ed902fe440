"""The accuracies that the Results view offers to automate at."""

from contextlib import suppress
from dataclasses import dataclass

from evals.analysis import automation
from evals.runs.stored import StoredRun
from handler_core.errors import RequestError

_USUAL = (0.8, 0.9, 0.95, 0.98, 0.99)
_DEFAULT = 0.95


@dataclass(frozen=True)
class Accuracies:
    labels: dict[str, str]  # by the value that the selection holds
    chosen: str

    @classmethod
    def of(cls, selected: str, best: float | None) -> "Accuracies":
        """Offer the best that a run can show too, and start from it."""
        chosen = float(selected or best or _DEFAULT)
        labels = {str(each): f"{each:.0%}" for each in sorted({*_USUAL, chosen, best or chosen})}
        return cls(labels | ({str(best): f"{best:.0%} (the best shown)"} if best else {}), str(chosen))


def best_accuracy(run: StoredRun, name: str, score: str) -> float | None:
    """Return the best accuracy that a set can show, where the default is out of its reach."""
    with suppress(RequestError):  # the Confidence section says why it has no threshold
        return automation(run, name, score, _DEFAULT).best_accuracy
    return None
