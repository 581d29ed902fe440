"""Blind voting between the baseline and one other set. A vote names its pair, so it cannot count for another."""

from typing import Any

from evals.analysis import next_pair, tallies
from evals.runs.stored import StoredRun
from evals.store.folder import as_line
from evals.types import Vote, digest
from handler_core.errors import RequestError
from playground.eval.selection import Selection
from playground.widgets import notice, render

_WINNERS = {"a": 0, "tie": None, "b": 1}


def ballot(run: StoredRun, selection: Selection, is_running: bool) -> str:
    if not selection.rival:
        return notice("A vote compares two sets, and this run has one.", "info")
    if is_running:
        return notice("Voting starts once the run has ended or is stopped.", "info")
    pair = next_pair(run, selection.baseline, selection.rival)
    return render(
        "vote.html",
        pair=pair,
        token=pair and digest(pair.case_id, pair.keys),
        tallies=tallies(run),
        count=len(_positions(run.folder.votes(), selection)),
    )


def cast(run: StoredRun, selection: Selection, click: Any) -> None:
    folder = run.folder
    with folder.locked():
        if click.get("action") == "undo":
            positions = _positions(votes := folder.votes(), selection)
            if positions and str(len(positions)) == click.get("count"):
                del votes[positions[-1]]
                folder.replace(folder.votes_file, map(as_line, votes))
            return
        pair = next_pair(run, selection.baseline, selection.rival)
        if not pair or click.get("pair") != digest(pair.case_id, pair.keys) or click.get("action") not in _WINNERS:
            raise RequestError("That pair has a vote already, or is no longer shown. This click was not counted.")
        folder.append(folder.votes_file, pair.model_copy(update={"winner": _WINNERS[click["action"]]}))


def _positions(votes: list[Vote], selection: Selection) -> list[int]:
    """Return the places of the votes between the two sets on screen."""
    return [at for at, vote in enumerate(votes) if {*vote.sets} == {selection.baseline, selection.rival}]
