"""The page's words for the options that hints and errors name."""

from typing import Any

from evals.types import OPTIONS, format_values
from handler_core.errors import HandlerError
from handler_core.wording import with_hint

LABELS = {name: option.label for name, option in OPTIONS.items() if option.label}
LABELS |= {"score": "Score", "by": "Slice by", "to": "Export as", "set": "Set"}  # the controls of Results
LABELS |= {"accuracy": "The accuracy that you need", "out": "Save as"}
_OF_FIELDS = LABELS | {"scorer": LABELS["scorers"]}


def as_control(option: str, value: Any) -> str:
    if option == "common":
        return f"{format_values(value)} in the sets"
    if option == "sets" and isinstance(value, dict):
        return " and ".join(f"a set that has {format_values(own)}" for own in value.values() if own)
    if option == "judge":
        return f"“{LABELS['scorers']}” set to judge"
    if option not in LABELS:
        return "the command line"
    is_left_to_a_button = value is None or value is True or "\n" in str(value)
    return f"“{LABELS[option]}”" + ("" if is_left_to_a_button else f" set to {value}")


def error_text(error: HandlerError) -> str:
    field = error.field or ""
    label = _OF_FIELDS.get(field.partition(".")[0], field)
    return with_hint(f"{label}: {error.message}" if label else error.message, error.hint, as_control)
