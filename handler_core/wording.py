"""The parts of messages. A hint names an option, which each way in words in its own terms."""

import json
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Wording = Callable[[str, Any], str]  # of an option, and its value or None


def as_key(option: str, value: Any) -> str:
    """Word an option as a keyword of Python."""
    return f"{option}={'…' if value is None else repr(value)}"


def flag_of(option: str) -> str:
    return {"scorers": "--scorer", "adapters": "--adapter", "sets": "--set"}.get(
        option, f"--{option}".replace("_", "-")
    )


def as_flag(option: str, value: Any) -> str:
    """Word an option as it is typed on the command line."""
    if option == "sets" and isinstance(value, dict):
        named = (f"{name}:{','.join(f'{key}={text}' for key, text in own.items())}" for name, own in value.items())
        return " ".join(f"--set {_as_argument(text.removesuffix(':'))}" for text in named)
    if isinstance(value, dict):
        value = (
            ",".join(f"{name}={inner}" for name, inner in value.items()) if option == "common" else json.dumps(value)
        )
    return flag_of(option) + ("" if value is None or value is True else f" {_as_argument(value)}")


def program() -> str:
    """The command line as it was started."""
    return "python -m evals" if sys.argv[0].endswith("__main__.py") else "handler-eval"


def _as_argument(value: Any) -> str:
    return shlex.quote(str(value).replace("\n", "\\n"))


@dataclass(frozen=True)
class Hint:
    """What to do, and with which option: "Choose another sheet" with `split`. Its values are alternatives."""

    action: str
    option: str
    values: tuple[Any, ...] = field(default=(None,), hash=False)  # some are objects
    otherwise: "Hint | None" = None
    command: tuple[str, ...] = ()  # the command and its arguments, where the option belongs to another than this one

    def worded(self, wording: Wording) -> str:
        options = " or ".join(wording(self.option, value) for value in self.values)
        if self.command and (
            wording is as_flag or (wording is as_key and self.option == "set")
        ):  # Python has no export
            options = " or ".join(as_flag(self.option, value) for value in self.values)
            options = f"`{program()} {shlex.join(self.command)} {options}`"
        sentence = f"{self.action} with {options}."
        return with_hint(sentence, self.otherwise, wording)


def with_hint(text: str, hint: Hint | None, wording: Wording) -> str:
    if hint is None:
        return text
    separator = "\n" if "\n" in text else " " if text.endswith((".", "?")) else ". "
    return text + separator + hint.worded(wording)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def list_names(names: Iterable[object]) -> str:
    """List names for a message. Control characters are escaped, and other scripts are not."""
    listed = list(names)
    shown = ", ".join(repr(name)[1:-1] for name in shortened([*map(str, listed[:20])], 40)) or "none"
    return f"{shown} and {len(listed) - 20} more" if len(listed) > 20 else shown


def shortened(names: list[str], width: int) -> list[str]:
    """Cut names to about this width. One that then looks like another keeps the part where they differ."""

    def cut(name: str) -> str:
        if len(name) <= width:
            return name
        at = max((_first_difference(name, other) for other in names if other != name), default=0)
        if at < width - 1:
            return f"{name[: width - 1]}…"
        start = max(width // 3, at - width // 4)
        end = start + width - width // 3 - 2
        return f"{name[: width // 3]}…{name[start:end]}{'…' * (end < len(name))}"

    short = [*map(cut, names)]
    return short if len({*short}) == len({*names}) else names


def _first_difference(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (own, theirs) in pairs if own != theirs), min(len(one), len(other)))
