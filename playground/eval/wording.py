"""The page's words for the options that hints and errors name."""

from typing import Any

from handler_core.errors import HandlerError
from handler_core.wording import with_hint

LABELS = {
    "limit": "Only the first N prompts",
    "rows": "Nested rows",
    "columns": "Column names",
    "constrain": "Only allowed answers",
    "prompt_field": "Prompt column",
    "reference_field": "Reference column",
    "id_field": "Id column",
    "answer_as": "A multiple-choice answer is",
    "split": "Sheet or list",
    "skip_bad_rows": "Skip rows that cannot be read",
    "system": "System prompt",
    "template": "Template",
    "prefill": "Start of the reply",
    "shots": "Examples",
    "mode": "Send as",
    "score": "Score",
    "by": "Slice by",
    "cluster": "Cluster by",
    "grid": "Grid",
    "repeats": "Repeats",
    "seed": "Run seed",
    "scorers": "Scorers",
    "forgetting": "Also measure what each has forgotten",
    "until_sure": "Stop as soon as the answer is clear",
    "margin": "Equal within",
    "budget": "Budget",
    "space": "Search these values instead",
    "to": "Export as",
    "set": "Set",
    "prompt_budget": "Prompt budget",
    "max_new_tokens": "max_new_tokens",
}
_OF_FIELDS = LABELS | {"scorer": "Scorers", "common": "All sets"}


def as_control(option: str, value: Any) -> str:
    if option not in LABELS:
        return "the command line"
    is_left_to_a_button = value is None or value is True or "\n" in str(value)
    return f"“{LABELS[option]}”" + ("" if is_left_to_a_button else f" set to {value}")


def error_text(error: HandlerError) -> str:
    field = (error.field or "").removeprefix("tune.")
    label = _OF_FIELDS.get(field.partition(".")[0], field)
    return with_hint(f"{label}: {error.message}" if label else error.message, error.hint, as_control)
