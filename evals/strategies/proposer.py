"""A model that reads a prompt's failures, and writes a better instruction.

The gepa package does this too, but it owns the loop and counts calls. Here, instructions race all other candidates
under one budget of tokens.
"""

from evals.runs.evaluator import Evaluator, Recorder
from evals.scorers import Scoring
from evals.scorers.faults import CLEAN
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import RunSet
from evals.types.sets import EvalSet
from handler_core.errors import HandlerError

_PROPOSALS, _FAILURES_SHOWN, _CHARACTERS = 4, 5, 500
_REQUEST = """A small language model got these inputs wrong.

{failures}

Its instruction was: {instruction}

Write a better instruction. Say what the task is, how to tell the answers apart, and what form an answer has. \
Use the language of the inputs, and quote none of them. Reply with the instruction alone."""


def propose(
    proposer: EvalSet,
    instruction: str | None,
    failures: list[tuple[Case, Output]],
    evaluator: Evaluator,
    meter: Recorder,
) -> list[str]:
    """Ask a model for instructions, each from other failures.

    They are stored as outputs, so a resumed search gets the same ones.
    """
    score, requests = evaluator.scoring.deciding, []
    for start in range(min(_PROPOSALS, len(failures))):
        shown = [
            f"Input: {case.headline[:_CHARACTERS]}\nIts reply: {output.turns[-1].answer.strip()[:_CHARACTERS]}\n"
            f"Right answer: {' or '.join(case.references)[:_CHARACTERS]}\n"
            f"Why it failed: {output.reasons.get(score, '')}"
            for case, output in failures[start::_PROPOSALS][:_FAILURES_SHOWN]
        ]
        content = _REQUEST.format(failures="\n\n".join(shown), instruction=instruction or "(none)")
        requests.append(Case(id=f"proposal {start}", messages=[{"role": "user", "content": content}]))
    writer = RunSet(**dict(proposer), unstated={"temperature": 0})
    outputs = Evaluator(evaluator.context, evaluator.cache, Scoring.choose([CLEAN], requests)).evaluate(
        [writer], requests, meter
    )
    if outputs and all(output.error for output in outputs):
        raise HandlerError(f"The proposer failed: {outputs[0].error}")
    in_order = sorted(outputs, key=lambda output: output.case_id)
    return [text for output in in_order if (text := output.turns[-1].answer.strip())]
