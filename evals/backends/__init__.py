"""Where an eval's text comes from: a model in this process, a server, or a Ray cluster."""

import threading
from collections.abc import Generator, Hashable, Sequence
from typing import Any, Protocol, runtime_checkable

from evals.types.outputs import Generated
from evals.types.records import Origin, RunSet
from evals.types.sets import EvalSet
from evals.types.tasks import Task
from handler_core.errors import RequestError
from handler_core.models.info import ModelInfo


class Backend(Protocol):
    info: ModelInfo
    origin: Origin

    def check(self, parameters: dict[str, Any]) -> None:
        """Raise if no prompt could run with these parameters."""

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        """Yield each task's result as it finishes. A task that fails alone gives a result with an error."""

    def close(self) -> None:
        """Free the model."""


@runtime_checkable
class OpenWeights(Protocol):
    """A backend that can give whole distributions, which no server's API does."""

    def forget_prompts(self) -> None:
        """Clear the prefix cache. Nothing may be running."""

    def distributions(
        self, texts: Sequence[tuple[list[int], int]], among: Sequence[Any], parameters: dict[str, Any]
    ) -> list[Any]:
        """The `ids` and `logprobs` at each token of each text, from its start on. See `Request.distributions`."""


class Backends(Protocol):
    """The models that an eval may use."""

    def target(self, eval_set: EvalSet) -> Hashable:
        """Return a key that is equal for the sets that one loaded model serves."""

    def is_server(self, eval_set: EvalSet) -> bool: ...

    def check_exists(self, eval_set: EvalSet) -> None:
        """Raise if the set's model cannot be found, without loading it."""

    def is_unchanged(self, recorded: RunSet) -> bool:
        """Whether its model would load as it is recorded, as far as that can be told without loading it."""

    def open(self, eval_set: EvalSet) -> Backend:
        """The set's model. Any other is freed first."""


class LoadedBackend:
    """A provider of one model that is already loaded, which is all that the web may use."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def target(self, eval_set: EvalSet) -> Hashable:
        self.check_exists(eval_set)
        return None

    def check_exists(self, eval_set: EvalSet) -> None:
        eval_set.refuse_thinking()
        info = self._backend.info
        loaded = f"{info.model} in {info.precision}" if eval_set.dtype or eval_set.quantization else info.model
        is_other = eval_set.dtype not in (None, "auto", info.dtype) or eval_set.model not in (None, info.model)
        if eval_set.endpoint or is_other or eval_set.quantization not in (None, info.quantization or "none"):
            raise RequestError(
                f"the app can use only the model that its owner loaded, {loaded}. "
                "Compare other models or endpoints on the command line or in Python.",
                f"set {eval_set.name!r}",
            )

    def is_server(self, eval_set: EvalSet) -> bool:
        return False

    def is_unchanged(self, recorded: RunSet) -> bool:
        return False  # it is loaded anyway

    def open(self, eval_set: EvalSet) -> Backend:
        return self._backend
