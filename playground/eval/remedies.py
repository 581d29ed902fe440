"""The button beside a finding. It opens the form with the remedy filled in, or the part of the results that helps."""

from typing import Any

from evals.types import Note
from playground.eval.wording import LABELS
from playground.widgets import packed, render

_PLACES = {
    "judge_unchecked": ("Vote", "section", "votes"),
    "failures": ("Show the failures", "show", "failures"),
    "collapse": ("Show the failures", "show", "failures"),
    "same_score": ("Read the replies", "show", "all"),
    "server": ("Show where the sets differ", "show", "disagreements"),
    "train_overlap": ("Show only the other rows", "show", "untrained"),
    "searched_rows": ("Show only the other rows", "show", "untrained"),
    "drift": ("Compare the drift of all", "section", "details"),
}
_OF_THE_SELECTION = ("score", "by")


def remedy_button(run: str, finding: Note) -> str:
    hint = finding.hint
    data: dict[str, Any]
    if hint and hint.option in _OF_THE_SELECTION and hint.values[0]:
        label, data = hint.action, {"select": hint.option, "to": hint.values[0]}
    elif hint and hint.option == "set":
        label, data = hint.action, {"select": "chosen", "to": hint.values[0], "section": "export"}
    elif hint and (hint.option in LABELS or hint.option in ("judge", "sets")):
        option, value = ("scorers", "judge") if hint.option == "judge" else (hint.option, hint.values[0])
        given = packed([] if value is None else [value])
        label, data = hint.action, {"action": "edit", "run": run, "option": option, "given": given}
        data["sets"] = packed([*(finding.hinted_sets or filter(None, [finding.set]))])
    elif finding.kind in _PLACES:
        label, key, value = _PLACES[finding.kind]
        data = {"select": key, "to": value}
    else:
        return ""
    return render("button.html", label=label.removesuffix(","), data=data)
