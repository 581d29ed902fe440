"""The prompt of a row that has it in plain fields, such as an instruction, a passage and a question."""

import re
from itertools import pairwise
from typing import Any

from evals.datasets.conversations import split_rendered
from evals.datasets.options import CONTEXTS, CONVERSATIONS, INSTRUCTIONS, PAIRS, QUESTIONS, TEXTS
from evals.datasets.references import ANSWERS, LABELS
from evals.datasets.row import PROMPT, Row
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text
from handler_core.prompts.messages import valid_text
from handler_core.wording import Hint


def read_user_turn(row: Row) -> dict[str, Any]:
    """One user turn of every field that is a part of the input."""
    names = [name for name in (*INSTRUCTIONS, *TEXTS, *CONTEXTS, *QUESTIONS) if row.find([name])]
    pair = next((pair for pair in PAIRS if all(row.find([name]) for name in pair)), ())
    texts = {name: as_text(row.fields[name]) for name in names}
    if not pair and (rendered := _rendered_chat(row, names)):
        return rendered
    for name in _repeated_parts(row, texts):
        del texts[name]
    parts = [text for name, text in texts.items() if row.take(PROMPT, name) is not None]
    labelled = [f"{name.capitalize()}: {as_text(row.take(PROMPT, name))}" for name in pair]
    if not (parts or labelled):
        known = [
            name
            for name in (*QUESTIONS, *INSTRUCTIONS, *TEXTS, *CONTEXTS, *CONVERSATIONS, "inputs", "turns")
            if name in row
        ]
        if known:
            raise RequestError("is empty", known[0])
        raise RequestError(
            f"has no field such as prompt, messages or question; it has {row.names}",
            hint=Hint("Name the prompt's column", "prompt_field"),
        )
    for name in texts.keys() & {*QUESTIONS, *TEXTS}:
        valid_text(row.fields[name], "the prompt")
    return {"text": "\n\n".join([*dict.fromkeys(parts), *filter(None, ["\n".join(labelled)])])}


def _repeated_parts(row: Row, texts: dict[str, str]) -> list[str]:
    """`prompt` is often made of the other fields. So is `text`, formatted for training, with the answer."""
    repeated = []
    answer = row.fields.get(row.find(ANSWERS) or "")
    for asked in (texts[name] for name in texts if name in (*INSTRUCTIONS, *QUESTIONS)):
        _, found, rest = texts.get("text", "").partition(asked)
        if found and (not isinstance(answer, str) or answer.strip() in rest):
            row.notes.append("text is not sent, since it repeats the prompt and may hold the answer.")
            repeated = ["text"]
    for name, text in texts.items() if "prompt" in texts else ():
        if name not in ("prompt", *repeated) and _holds_words(texts["prompt"], text):
            row.notes.append(f"{name} is not sent, since prompt holds it already.")
            repeated.append(name)
    return repeated


def _holds_words(text: str, part: str) -> bool:
    """`ate` is not in `Translate`."""
    edges = (before[-1:] + after[:1] for before, after in pairwise(text.split(part.strip())))
    return any(not re.search(r"[A-Za-z\d]", each) for each in edges)


def _rendered_chat(row: Row, names: list[str]) -> dict[str, Any] | None:
    """A lone `text`, or DPO's `chosen` without a prompt, may hold the answer too. A dialogue to classify does not."""
    name = "text" if names == ["text"] else "chosen" if not names else None
    split = split_rendered(row.fields[name]) if name and isinstance(row.fields.get(name), str) else None
    if not name or not split:
        return None
    other = row.find(each for each in (*ANSWERS, *LABELS) if each != name)
    if other and as_text(row.fields[other]).strip() != split[1].strip():
        return None
    row.take("prompt and reference", name)
    row.notes.append(
        f"{name} holds a rendered chat: it is sent as raw text up to its last answer, which is the reference."
    )
    return {"prompt": split[0], "references": [split[1]]}
