"""Plain clients of a served model: over HTTP, or of an exported folder that is loaded here."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from evals.backends.apis import OpenAiApi
from evals.backends.dialects import HandlerLabApi
from evals.backends.discovery import choose_api
from evals.backends.gguf import check_gguf
from evals.backends.http import Connection, RefusalError
from evals.backends.llama_cpp import LlamaServer
from evals.backends.ollama import OllamaApi
from evals.backends.tgi import HandlerApi
from evals.export.carried import CarriedRecipe
from evals.export.generation_config import inexpressible
from evals.export.model import llama_flags
from evals.types.cases import Case
from evals.types.outputs import Generated
from evals.types.tasks import Task
from handler_core.errors import HandlerError, RequestError
from handler_core.settings import Settings

_WITHOUT_A_FLAG = ("presence_penalty", "frequency_penalty", "logit_bias")  # in the commands of an export's README


class Client(Protocol):
    duties: dict[str, Any]  # the parameters that an export's README tells it to send, beside a constraint

    def ask(self, case: Case, parameters: dict[str, Any]) -> Generated:
        """The server decides all but these parameters."""

    def state(self, case: Case, parameters: dict[str, Any]) -> Generated:
        """Ask with these parameters, and all others neutral where the API allows that."""

    def can_send(self, name: str, value: Any) -> bool: ...

    def rendered(self, case: Case) -> str | None:
        """The server's prompt, where it tells."""

    def close(self) -> None: ...


class HttpClient:
    def __init__(self, carried: CarriedRecipe, connection: Connection, model: str | None = None) -> None:
        self._carried, self._connection = carried, connection
        self._api = choose_api(self._connection, model)
        if (
            isinstance(self._api, HandlerApi)
            and self._connection.probe("/v1/models")
            and not self._connection.probe("/info")
        ):
            self._connection = Connection(f"{self._connection.root}/v1")  # it is no handler, and was named without /v1
            self._api = choose_api(self._connection, model)
        has_own_defaults = isinstance(self._api, HandlerApi | HandlerLabApi | OllamaApi)
        self.duties = {} if has_own_defaults else carried.values_of(_WITHOUT_A_FLAG)

    def ask(self, case: Case, parameters: dict[str, Any]) -> Generated:
        try:
            if isinstance(self._api, HandlerApi):
                return self._api.send(self._carried.spec.inputs_of(case), parameters)
            ask = self._api.ask_plainly if isinstance(self._api, OpenAiApi) else self._api.generate
            return ask(self._carried.sent_by_client(case), parameters)
        except RequestError as error:
            return _refused(error)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HandlerError("The server's reply has a shape that we do not know.") from None

    def state(self, case: Case, parameters: dict[str, Any]) -> Generated:
        if not isinstance(self._api, OpenAiApi):
            return self.ask(case, parameters)
        try:
            return self._api.generate(self._carried.sent_by_client(case), parameters)
        except RequestError as error:
            return _refused(error)

    def can_send(self, name: str, value: Any) -> bool:
        with suppress(RequestError):
            return bool(self._api.parameters({name: value}))
        return False

    def rendered(self, case: Case) -> str | None:
        with suppress(HandlerError, ValueError, LookupError, TypeError):  # an older server lacks the route
            return self._api.rendered(self._carried.sent_by_client(case)) if isinstance(self._api, OpenAiApi) else None
        return None

    def close(self) -> None:
        self._connection.close()


class FolderClient:
    """A client of an exported folder that follows its README, so that only weights and template are tested."""

    def __init__(self, carried: CarriedRecipe, folder: Path) -> None:
        from evals.backends.local import LocalBackend  # these import torch, which takes seconds
        from handler_core.core import Core

        self._carried = carried
        settings: dict[str, Any] = {
            "model": str(folder),
            "revision": None,
            "base": None,
            "adapters": {},
            "quantization": None,
        }
        settings |= {"profile": "default", "trust_remote_code": carried.spec.chosen.origin.trust_remote_code}
        self._backend = LocalBackend(Core(Settings.read(dtype=carried.spec.model.dtype).model_copy(update=settings)))
        self.duties = carried.values_of(inexpressible(carried.spec))

    def ask(self, case: Case, parameters: dict[str, Any]) -> Generated:
        task = Task(case.id, case.id, self._carried.sent_by_client(case), parameters)
        ((_, generated),) = self._backend.generate([task], threading.Event())
        return generated

    state = ask

    def can_send(self, name: str, value: Any) -> bool:
        return True

    def rendered(self, case: Case) -> str | None:
        return None

    def close(self) -> None:
        if backend := vars(self).pop("_backend", None):  # so that its memory is free for the evaluated model
            backend.close()


class GgufClient(HttpClient):
    """A client of a file that we serve, under the flags that an export's README gives."""

    def __init__(self, carried: CarriedRecipe, file: Path, takes: Callable[[str], bool] = lambda name: True) -> None:
        """`takes` says which parameters the file's real server has."""
        check_gguf(file, llama_cpp := carried.spec.gguf.llama_cpp)
        self._server, self._takes = LlamaServer(file, llama_cpp, llama_flags(carried.spec, takes)), takes
        super().__init__(carried, self._server.connection)

    def can_send(self, name: str, value: Any) -> bool:
        return self._takes(name) and super().can_send(name, value)

    def close(self) -> None:
        self._server.close()


def _refused(error: RequestError) -> Generated:
    return Generated(error=str(error), is_too_long=isinstance(error, RefusalError) and error.is_too_long)
