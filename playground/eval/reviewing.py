"""Steps through a set's failures, suspect references first. A decision names its case, so it cannot land on another."""

from typing import Any

from evals.analysis import Report, answer_of, mistakes_of
from evals.context import EvalContext
from evals.runs.rescoring import review
from evals.runs.stored import StoredRun
from handler_core.errors import RequestError
from handler_core.turns.messages import valid_text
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
    place = min(max(selection.page, 0), len(ids) - 1)
    output = outputs[ids[place]] if ids else None
    return render(
        "review.html",
        run=run,
        output=output,
        score=score,
        place=place,
        count=len(ids),
        is_suspect=output and output.case_id in suspects,
    )


def decide(context: EvalContext, run: StoredRun, selection: Selection, click: Any) -> None:
    id, action = str(click.get("case")), click.get("action")
    if action == "unreview":
        return review(context, id, None)
    output = clicked_output(run, click)
    references, score = run.cases[id].references, run.of_rows(selection.score)
    if id in run.reviewed:
        raise RequestError(f"Case {id} has a decision already, so this one was not counted.")
    if action == "reply":
        if score in output.unclear:
            raise RequestError("This reply gives no clear answer. Type the answer that it means.")
        references = [*dict.fromkeys([*references, answer_of(run, output, score)])]
    elif action == "answer":
        references = [valid_text(click.get("text"), "The answer").strip()]
    if len(references[-1]) > _MAX_CHARACTERS and action != "reference":
        raise RequestError(f"An answer has at most {_MAX_CHARACTERS:,} characters.")
    return review(context, id, references)
