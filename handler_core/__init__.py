"""Handler Lab's generation core. The names below are its public interface; its modules are private."""

from typing import TYPE_CHECKING, Any

from handler_core.errors import HandlerError, RequestError
from handler_core.params import Params

if TYPE_CHECKING:
    from handler_core.serving.handler import EndpointHandler

__all__ = ["EndpointHandler", "HandlerError", "Params", "RequestError"]


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, which reading a prompt file or a run need not wait for.
    if name != "EndpointHandler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from handler_core.serving.handler import EndpointHandler

    return EndpointHandler
