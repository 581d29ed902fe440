"""The accuracies that the Confidence section offers to automate at."""

from contextlib import suppress
from dataclasses import dataclass

from evals.analysis import automation
from evals.runs.stored import StoredRun
from handler_core.errors import RequestError
from playground.eval.selection import Selection

_USUAL = (0.8, 0.9, 0.95, 0.98, 0.99)
_DEFAULT = 0.95


@dataclass(frozen=True)
class Accuracies:
    labels: dict[str, str]  # by the value that the selection holds
    chosen: str

    @classmethod
    def of(cls, run: StoredRun, name: str, selection: Selection) -> "Accuracies":
        """Offer the best that the run can show too, and start from it where the default is out of reach."""
        best = None
        with suppress(RequestError):  # the section says why the set has no threshold
            if selection.section in ("confidence", "export"):
                best = automation(run, name, selection.score, _DEFAULT).best_accuracy
        chosen = float(selection.accuracy or best or _DEFAULT)
        labels = {str(each): f"{each:.0%}" for each in sorted({*_USUAL, chosen, best or chosen})}
        return cls(labels | ({str(best): f"{best:.0%} (the best shown)"} if best else {}), str(chosen))
