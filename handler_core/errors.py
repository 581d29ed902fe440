"""The errors whose text is written for the caller. Any other exception is a bug."""

import logging
import traceback
from typing import Self

from pydantic import ValidationError

from handler_core.wording import Hint, Wording, as_key, with_hint

logger = logging.getLogger("handler_core")


class HandlerError(Exception):
    """Base of our errors. `field` names the part of the request that is at fault, and `hint` an option that helps."""

    status = 500

    def __init__(self, message: str, field: str | None = None, hint: Hint | None = None) -> None:
        # Either may quote a caller's half of a surrogate pair, which no response could carry.
        self.message = message.encode(errors="backslashreplace").decode()
        self.field = field and field.encode(errors="backslashreplace").decode()
        self.hint = hint
        super().__init__(self.message, self.field, hint)

    def __str__(self) -> str:
        return self.worded(as_key)

    @property
    def cause(self) -> str:
        """The text without its hint."""
        return f"{self.field}: {self.message}" if self.field else self.message

    def worded(self, wording: Wording) -> str:
        return with_hint(self.cause, self.hint, wording)

    def within(self, field: str) -> Self:
        """The same error, as that of a larger part of the request."""
        return type(self)(self.cause, field, self.hint)


class RequestError(HandlerError, ValueError):
    """The input is wrong, and sending it again will not help."""

    status = 400

    @classmethod
    def from_validation(cls, error: ValidationError, within: str = "") -> "RequestError":
        """Pydantic's first complaint, without the input that it would quote."""
        first = error.errors()[0]
        path = ".".join(str(part)[:60] for part in (within, *first["loc"]) if part != "")
        return cls(first["msg"].removeprefix("Value error, "), path or None)


class LimitError(RequestError):
    """The input is past one of the owner's limits."""


class BusyError(HandlerError):
    """The queue is full; a later try may work."""

    status = 429


class GenerationError(HandlerError):
    """A valid request failed while it ran."""


class LoadError(HandlerError):
    """The model, an adapter or a setting cannot be used."""


def unexpected(error: Exception) -> HandlerError:
    """An error that is safe to hand to a caller.

    It carries no traceback, which would keep tensors alive. Of a foreign exception, the caller gets the type and the
    log gets the place; its text may quote a prompt, so it goes to neither.
    """
    if isinstance(error, HandlerError):
        return type(error)(error.message, error.field, error.hint)
    logger.error("%s raised at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return GenerationError(f"generation failed with {type(error).__name__}; the server's log says where")
