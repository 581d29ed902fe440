"""Where an eval's text comes from: a model in this process, a server, or a Ray cluster."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from evals.scorers.types import Continuation
from evals.types.records import Generated, Origin, RunSet
from evals.types.sets import EvalSet
from handler_core.errors import RequestError
from handler_core.models.info import ModelInfo
from handler_core.prompts import Chat
from handler_core.prompts.messages import Message


@dataclass(frozen=True)
class Task:
    key: str
    case_id: str
    prompt: str | Chat
    parameters: dict[str, Any]
    follow_ups: tuple[str, ...] = ()
    generates: bool = True
    continuations: tuple[Continuation, ...] = ()  # whose likelihoods after the prompt are wanted
    alternatives: int = 0  # of the first token, where the backend can tell them

    def prompt_after(self, turns: Sequence[Generated]) -> str | Chat:
        """The prompt of the next turn, given the replies so far."""
        prompt = self.prompt
        for turn, question in zip(turns, self.follow_ups, strict=False):
            assert isinstance(prompt, Chat)
            exchange: list[Message] = [
                {"role": "assistant", "content": prompt.prefill + turn.text},
                {"role": "user", "content": question},
            ]
            prompt = Chat(prompt.messages + exchange, tools=prompt.tools)
        return prompt

    def result(self, turns: Sequence[Generated]) -> Generated | None:
        """All turns as one, once there is no further turn to ask for."""
        *earlier, last = turns
        if len(earlier) < len(self.follow_ups) and not last.error:
            return None
        whole = {"earlier_texts": [turn.text for turn in earlier], "new_tokens": sum(turn.new_tokens for turn in turns)}
        return last.model_copy(update=whole)


class Backend(Protocol):
    info: ModelInfo
    origin: Origin

    def check(self, parameters: dict[str, Any]) -> None:
        """Raise if no prompt could run with these parameters."""

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Iterator[tuple[Task, Generated]]:
        """Each task's result as it finishes. A task that fails alone gives a result with an error."""

    def close(self) -> None:
        """Free the model."""


class Backends(Protocol):
    """The models that an eval may use."""

    def target(self, eval_set: EvalSet) -> Hashable:
        """Equal for sets that one loaded model serves."""

    def check_exists(self, eval_set: EvalSet) -> None:
        """Raise if the set's model cannot be found, without loading it."""

    def is_unchanged(self, recorded: RunSet) -> bool:
        """Whether its model would load as it is recorded, as far as that can be told without loading it."""

    def open(self, eval_set: EvalSet) -> Backend:
        """The set's model. Any other is freed first."""


class LoadedBackend:
    """Only the model that its owner has loaded, which is all that the web may use."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def target(self, eval_set: EvalSet) -> Hashable:
        self.check_exists(eval_set)
        return None

    def check_exists(self, eval_set: EvalSet) -> None:
        loaded = self._backend.info.model
        if eval_set.endpoint or eval_set.model not in (None, loaded):
            raise RequestError(
                f"the app can use only the model that its owner loaded, {loaded}. "
                "Compare other models or endpoints on the command line or in Python.",
                f"set {eval_set.name!r}",
            )

    def is_unchanged(self, recorded: RunSet) -> bool:
        return False  # it is loaded anyway

    def open(self, eval_set: EvalSet) -> Backend:
        return self._backend
