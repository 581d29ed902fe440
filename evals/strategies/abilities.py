"""What a set's server can do. Only its replies tell, so a search asks before it spends its budget."""

from functools import cached_property
from typing import Any

from evals.context import EvalContext
from evals.runs.shared_sampling import takes
from evals.types.records import RunSet
from handler_core.prompts import Chat

_GREETING = "Hello"
_CHAT = Chat([{"role": "user", "content": _GREETING}])


class Abilities:
    """A model in this process can do all, and is asked nothing."""

    def __init__(self, eval_set: RunSet, context: EvalContext) -> None:
        self._set, self._context = eval_set, context
        self.is_server = context.backends.is_server(eval_set)

    def takes(self, parameters: dict[str, Any]) -> bool:
        return takes(self._context.backend_of(self._set), parameters) and self._answers(_CHAT, parameters)

    @cached_property
    def takes_temperature(self) -> bool:
        return self.takes({"temperature": 0})

    @cached_property
    def takes_raw_text(self) -> bool:
        return self._answers(_GREETING, {})

    @cached_property
    def takes_prefill(self) -> bool:
        return self._answers(Chat(_CHAT.messages, _GREETING), {})

    def _answers(self, prompt: str | Chat, parameters: dict[str, Any]) -> bool:
        return not (self.is_server and self._context.try_once(self._set, prompt, parameters).error)
