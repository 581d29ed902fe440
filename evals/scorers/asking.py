"""Asks a judge short questions, with more room where it thinks or explains before it answers."""

from collections.abc import Callable, Mapping

from evals.context import EvalContext
from evals.types.outputs import Generated
from evals.types.sets import EvalSet
from evals.types.tasks import ROOMS, Task
from handler_core.prompts import Chat

_LEAST_ON_A_SERVER = 16  # tokens; some refuse a lower limit
_TRIALS = 3  # questions that try a limit first. If it settles none of them, the others skip it.


def ask_with_room(
    judge: EvalSet,
    questions: Mapping[str, str],
    context: EvalContext,
    keep: Callable[[Task, Generated], None],
    *,
    limit: int,
    is_enough: Callable[[Task, Generated], bool] = lambda task, generated: False,
    alternatives: int = 0,
) -> None:
    """Hand each question's last reply to `keep`. `is_enough` says where a reply that was cut off will do."""
    due = dict(questions)

    def ask(keys: list[str], room: int) -> None:
        def settle(task: Task, generated: Generated) -> None:
            may_go_on = room < ROOMS[0] or (generated.turns[-1].is_unfinished and room < ROOMS[-1])
            if generated.finish_reason != "length" or not may_go_on or is_enough(task, generated):
                del due[task.key]
                keep(task, generated)

        parameters, ours = {"temperature": 0, "max_new_tokens": room}, frozenset({"temperature"})
        chats = {key: Chat([{"role": "user", "content": due[key]}]) for key in keys}
        tasks = [
            Task(key, key, chat, parameters, alternatives=alternatives, unstated=ours) for key, chat in chats.items()
        ]
        context.answer(judge, tasks, settle)

    is_server = context.backends.is_server(judge)
    for room in (max(limit, _LEAST_ON_A_SERVER) if is_server else limit, *ROOMS):
        keys = [*due]
        trials = keys[:_TRIALS] if is_server and room < ROOMS[0] else keys
        ask(trials, room)
        if any(key not in due for key in trials):
            ask(keys[len(trials) :], room)
