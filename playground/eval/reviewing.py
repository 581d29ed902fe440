"""Steps through a set's failures, suspect references first. A decision names its case, so it cannot land on another."""

from difflib import get_close_matches
from typing import Any

from evals.analysis import Report, answer_of, mistakes_of
from evals.context import EvalContext
from evals.runs.rescoring import review
from evals.runs.stored import StoredRun
from evals.scorers import class_key
from evals.types import Case, Output
from handler_core.errors import RequestError
from handler_core.turns.messages import valid_text
from handler_core.wording import list_names
from playground.eval.selection import Selection, clicked_output
from playground.widgets import render

_MAX_CHARACTERS = 20_000


def card(run: StoredRun, selection: Selection, report: Report) -> str:
    score, reviewed = run.of_rows(selection.score), {*run.reviewed}
    outputs = {
        output.case_id: output
        for output in reversed(mistakes_of(run, report.set, score))
        if not output.error and output.case_id not in reviewed and run.cases[output.case_id].references
    }
    suspects = [suspect.case_id for suspect in report.suspects if suspect.case_id in outputs]
    ids = [*dict.fromkeys([*suspects, *reversed(outputs)])]
    if not run.is_finished:  # in the order in which they came, so that a new one moves no card
        ids = [
            *dict.fromkeys(
                each.case_id for each in run.folder.outputs() if each.set == report.set and each.case_id in outputs
            )
        ]
    place = min(max(selection.page, 0), len(ids) - 1)
    output = outputs[ids[place]] if ids else None
    return render(
        "review.html",
        run=run,
        output=output,
        score=score,
        classes=[*_classes(run, run.cases[output.case_id]).values()] if output else [],
        place=place,
        count=len(ids),
        is_suspect=output and output.case_id in suspects,
    )


def decide(context: EvalContext, run: StoredRun, selection: Selection, click: Any) -> str:
    """Store a decision, or return the HTML of a question about it."""
    id, action = str(click.get("case")), click.get("action")
    if action == "unreview":
        review(context, id, None)
        return ""
    output = clicked_output(run, click)
    case, score = run.cases[id], run.of_rows(selection.score)
    if id in run.reviewed:
        raise RequestError(f"Case {id} has a decision already, so this one was not counted.")
    references = case.references
    if action == "reply":
        references = [*dict.fromkeys([*references, _limited(_answer_in(run, output, score))])]
    elif action in ("answer", "new class"):
        typed = _limited(valid_text(click.get("given") or click.get("text"), "The answer").strip())
        names, classes = [typed] if case.labels is None else typed.split(","), _classes(run, case)
        names = [classes.get(class_key(name), name.strip()) for name in names if name.strip()]
        if action == "answer" and classes and {*names} - {*classes.values()}:
            return _question(names, [*classes.values()], click)
        references = [", ".join(names)]
    review(context, id, references)
    return ""


def _answer_in(run: StoredRun, output: Output, score: str) -> str:
    if score in output.unclear:
        raise RequestError("This reply gives no clear answer. Type the answer that it means.")
    answer = answer_of(run, output, score)
    if output.finish_reason == "length" and run.scores[score].evidence != "class":
        raise RequestError("This reply was cut off, so it cannot be a reference. Type the answer that it means.")
    return answer


def _limited(answer: str) -> str:
    if len(answer) > _MAX_CHARACTERS:
        raise RequestError(f"An answer has at most {_MAX_CHARACTERS:,} characters.")
    return answer


def _classes(run: StoredRun, case: Case) -> dict[str, str]:
    """Return the file's classes and those that the review has added, by what all their spellings share."""
    if case.options or not (classes := run.manifest.mapping.classes):
        return {}
    added = [name for id in run.reviewed for name in run.cases[id].labels or run.cases[id].references]
    known: dict[str, str] = {}
    for name in (*classes, *added):
        known.setdefault(class_key(name), name)
    return known


def _question(names: list[str], classes: list[str], click: Any) -> str:
    closest = [next(iter(get_close_matches(name, classes, n=1)), "") for name in names]
    return render(
        "new_class.html",
        click=click,
        typed=", ".join(names),
        unknown=list_names(name for name in names if name not in classes),
        classes=list_names(classes),
        likeliest=", ".join(closest) if all(closest) else "",
    )
