"""The prompt of a row that has it in plain fields, such as an instruction, a passage and a question."""

import re
from itertools import pairwise
from typing import Any

from evals.datasets.cells import as_prose, is_filled, is_list_of_texts
from evals.datasets.conversations import split_rendered
from evals.datasets.layouts import NAMES, PROMPT_NAMES
from evals.datasets.roles import LEFT_OUT, PROMPT, PROMPT_AND_REFERENCE, Row
from evals.datasets.shapes import lists_of_rows
from evals.types.mapping import FieldMapping
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text, field_name, fields_in, fill
from handler_core.wording import Hint


def mapped_user_turn(row: Row, mapping: FieldMapping) -> str:
    """Join the parts that the mapping names into one user turn, without those that the row lacks."""
    texts = []
    for part in mapping.prompt:
        if names := fields_in(part):
            texts.append(fill(part, row.fields))
            row.roles |= dict.fromkeys(names, PROMPT)
        elif (value := row.take(PROMPT, field_name(part))) is not None:
            is_tokens = mapping.sequence and is_list_of_texts(value)
            texts.append(" ".join(value) if is_tokens else as_prose(value))
    row.parts = mapping.prompt
    return "\n\n".join(dict.fromkeys(texts))


def read_user_turn(row: Row, mapping: FieldMapping) -> dict[str, Any]:
    """Join every field that is named as a part of the input into one user turn."""
    answers = {*map(field_name, mapping.answer_paths)}
    names = [name for name in NAMES.turn_parts if row.find([name]) and name not in answers]
    pair = next((pair for pair in NAMES.pairs if all(row.find([name]) for name in pair)), ())
    texts = {name: as_prose(row.fields[name]) for name in names}
    if not pair and (rendered := _rendered_chat(row, names)):
        return rendered
    for name in _repeated_parts(row, texts):
        del texts[name]
        row.roles[name] = LEFT_OUT
    if not (texts or pair):
        raise _no_prompt(row)
    for name in texts.keys() & {*NAMES.questions, *NAMES.texts}:
        if texts[name] == as_text(row.fields[name]) and not isinstance(row.fields[name], str):
            raise RequestError(
                "is a list, an object or a number, and no text", name, Hint("Name a path in it", "prompt_field")
            )
    labelled = "\n".join(f"{name.capitalize()}: {{{name}}}" for name in pair)
    if not (text := mapped_user_turn(row, FieldMapping(prompt=[*texts, *filter(None, [labelled])]))).strip():
        raise RequestError("is empty", next(iter(texts)))
    return {"text": text}


def _no_prompt(row: Row) -> RequestError:
    if empty := [name for name in PROMPT_NAMES if name in row and not is_filled(row.fields[name])]:
        return RequestError("is empty", empty[0])
    nested = tuple(path for path, _ in lists_of_rows(row.fields))[:4]
    otherwise = Hint("If the rows are nested, find them", "rows", nested) if nested else None
    return RequestError(
        f"has no field such as prompt, messages or question; it has {row.names}",
        hint=Hint("Name the prompt's column", "prompt_field", otherwise=otherwise),
    )


def _repeated_parts(row: Row, texts: dict[str, str]) -> list[str]:
    """`prompt` is often made of the other fields. So is `text`, formatted for training, with the answer."""
    repeated = []
    answer = row.fields.get(row.find(NAMES.answers) or "")
    for asked in (texts[name] for name in texts if name in (*NAMES.instructions, *NAMES.questions) and texts[name]):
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
    return any(not re.search(r"[A-Za-z\d]", edge) for edge in edges)


def _rendered_chat(row: Row, names: list[str]) -> dict[str, Any] | None:
    """A lone `text`, or DPO's `chosen` without a prompt, may hold the answer too. A dialogue to classify does not."""
    name = "text" if names == ["text"] else "chosen" if not names else None
    split = split_rendered(row.fields[name]) if name and isinstance(row.fields.get(name), str) else None
    if not name or not split:
        return None
    other = row.find(column for column in (*NAMES.answers, *NAMES.labels) if column != name)
    if other and as_text(row.fields[other]).strip() != split[1].strip():
        return None
    row.take(PROMPT_AND_REFERENCE, name)
    row.notes.append(
        f"{name} holds a rendered chat: it is sent as raw text up to its last answer, which is the reference."
    )
    return {"prompt": split[0], "references": [split[1]]}
