"""The eval's messages name flags and a spec's keys. On the page they name its controls."""

import re

from handler_core.errors import HandlerError

LABELS = {
    "limit": "Only the first N prompts",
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
    "grid": "Grid",
    "repeats": "Repeats",
    "seed": "Run seed",
    "scorers": "Scorers",
    "forgetting": "Measure forgetting",
    "until_sure": "Run until sure",
    "margin": "Equal within",
    "budget": "Budget",
    "space": "Search space",
}
_OF_FIELDS = LABELS | {"scorer": "Scorers", "common": "All sets"}


def reworded(text: str) -> str:
    def control(flag: re.Match[str]) -> str:
        label = LABELS.get(flag[1].replace("-", "_"))
        return f"“{label}”" if label else flag[0]

    return re.sub(r"(?<![\w-])--([a-z-]+)", control, text.replace("only with --run-tests", "only on the command line"))


def error_text(error: HandlerError) -> str:
    field = (error.field or "").removeprefix("tune.")
    label = _OF_FIELDS.get(field.partition(".")[0], field)
    return reworded(f"{label}: {error.message}" if label else error.message)
