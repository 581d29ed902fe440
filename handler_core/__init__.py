"""Handler Lab's generation core. The names below are its public interface; its modules are private."""

from handler_core.errors import HandlerError, RequestError
from handler_core.params import Params
from handler_core.serving.handler import EndpointHandler

__all__ = ["EndpointHandler", "HandlerError", "Params", "RequestError"]
