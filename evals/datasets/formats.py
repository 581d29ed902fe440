"""From a row to cases, by the names of its fields."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from evals.cases import ID_FIELDS, Case, fields_of
from handler_core.errors import RequestError
from handler_core.params import ALIASES, Params, clean, group_of, is_parameter
from handler_core.profiles import Profile
from handler_core.prompts import Chat, Message, valid_text
from handler_core.recipe import with_system
from handler_core.serving.handler_requests import read_inputs
from handler_core.serving.openai_format import constraint_of_format
from handler_core.settings import Limits
from handler_core.templates import as_text, field_name, fields_in, fill, list_names

Row = dict[str, Any]

_TEXTS = ("prompt", "question", "instruction", "input", "query", "problem", "text")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_CONTEXTS = ("context", "input")
_REFERENCES = (
    *("references", "reference", "ideal", "target", "targets", "expected", "expected_output", "expected_answer"),
    *("answer", "answers", "best_answer", "completion", "canonical_solution", "response", "output", "solution"),
)
_MARKS_OF_RAW_TEXT = ("completion", "entry_point", "canonical_solution")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function": "tool"}
# Beside a prompt, `seed`, `n` or `choices` usually belong to the data set. In `parameters`, any name counts.
_SAMPLING = {name for name in Params.model_fields if group_of(name) in ("basic", "sampling")}
_LOOSE_PARAMETERS = _SAMPLING - {"seed"} | {"stop", "max_tokens"}


@dataclass(frozen=True)
class ReadOptions:
    prompt_field: str | None = None
    reference_field: str | None = None
    id_field: str | None = None
    templates: tuple[str | None, ...] = (None,)  # those of the sets, which every row must fit; None needs a prompt
    limit: int | None = None
    skip_bad_rows: bool = False
    profile: Profile = field(default_factory=Profile)  # how a logged handler request was understood

    @property
    def prompt_fields(self) -> list[str]:
        own = [field_name(self.prompt_field)] if self.prompt_field else [*_TEXTS, *_CONVERSATIONS, "inputs", "turns"]
        return [name for template in self.templates for name in (fields_in(template) if template else own)]


def cases_of(raw: object, number: str, options: ReadOptions, limits: Limits) -> list[Case]:
    columns = _columns(raw)
    for template in filter(None, options.templates):
        fill(template, columns)
    row = _fields(columns if options.prompt_field else raw)
    if options.reference_field:
        row = _fields(columns) | row
    for name in (options.prompt_field, options.reference_field, options.id_field):
        if name and field_name(name) not in row:
            raise RequestError(f"has no field {name!r}; it has {list_names(row)}")
    for name in (*_CONVERSATIONS, "turns", "parameters", "tools", "schema"):  # a spreadsheet holds them as JSON text
        if isinstance(row.get(name), str) and row[name].lstrip().startswith(("[", "{")):
            row[name] = limits.parse_json(row[name], name)
    id = _first(row, [field_name(options.id_field)] if options.id_field else ID_FIELDS)
    common = {
        "id": number if id is None else valid_text(str(id).strip(), "id"),
        "columns": columns,
        "prefill": _first(row, ["prefill"], blank=True) or "",
        "follow_ups": row.get("follow_ups") or [],
        "tools": _first(row, ["tools", "functions"]) or [],
        "test": row["test"] if isinstance(row.get("test"), str) else "",
        "entry_point": row.get("entry_point") or "",
        "answer_schema": next(
            (row[name] for name in ("schema", "answer_schema") if isinstance(row.get(name), dict)), None
        ),
    }
    try:
        cases = [
            Case.model_validate(common | _completed(parts, row, options)) for parts in _prompts(row, options, limits)
        ]
    except ValidationError as error:
        raise RequestError.from_validation(error) from None
    for case in cases:
        valid_text(json.dumps(case.as_json(with_columns=True), ensure_ascii=False), "the row")
    return cases


def _columns(raw: object) -> Row:
    if isinstance(raw, str | list):
        return {"prompt": raw}
    if not isinstance(raw, dict):
        raise RequestError("should be an object, a conversation or a string")
    is_stored_case = "references" in raw and isinstance(raw.get("columns"), dict)
    return raw["columns"] if is_stored_case else raw


def _fields(raw: object) -> Row:
    if not isinstance(raw, dict):
        return _columns(raw)
    row = {field_name(name): value for name, value in raw.items()}
    if isinstance(body := row.get("body"), dict):  # OpenAI's batch format
        given = {name: value for name, value in body.items() if is_parameter(name) and name != "logprobs"}
        parameters = given | constraint_of_format(body.get("response_format"))
        return row | body | {"parameters": parameters, "mode": "chat" if "messages" in body else "raw"}
    return row


def _prompts(row: Row, options: ReadOptions, limits: Limits) -> list[Row]:
    try:
        return _own_prompts(row, options, limits)
    except RequestError:
        if None in options.templates:
            raise
        return [{"prompt": ""} if _is_raw(row) else {"messages": []}]


def _own_prompts(row: Row, options: ReadOptions, limits: Limits) -> list[Row]:
    if options.prompt_field:
        return [_text_or_conversation(row[field_name(options.prompt_field)], row)]
    if _first(row, ["inputs"]) is not None:
        return _logged_request(row, options.profile, limits)
    for names, read in _SHAPES:
        if (value := _first(row, names)) is not None:
            return read(value, row)
    if blank := [name for name in options.prompt_fields if name in row]:
        raise RequestError("is empty", blank[0])
    raise RequestError(
        f"has no field such as prompt, messages or question; it has {list_names(row)} (see --prompt-field)"
    )


def _logged_request(row: Row, profile: Profile, limits: Limits) -> list[Row]:
    """As the handler reads it: there, a last assistant message is continued."""
    return [fields_of(each.prompt) | {"parameters": each.parameters} for each in read_inputs(row, profile, limits)]


def _turns(turns: object, row: Row) -> list[Row]:
    if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns):
        return [_conversation(turns)]
    given = _first(row, _REFERENCES)
    references = given if isinstance(given, list) else [None] * (len(turns) - 1) + [given]
    each = [_reference_texts(reference) for reference in [*references, *[None] * len(turns)][: len(turns)]]
    follow_ups = [{"content": turn, "references": own} for turn, own in zip(turns[1:], each[1:], strict=True)]
    return [{"messages": [_user(turns[0])], "follow_ups": follow_ups, "references": each[0]}]


def _instruction(instruction: object, row: Row) -> list[Row]:
    instances = row.get("instances") or [{}]
    if not isinstance(instances, list) or not all(isinstance(each, dict) for each in instances):
        raise RequestError("should be a list of {input, output} objects", "instances")
    return [
        _text(_joined(instruction, _first(row | each, _CONTEXTS)), row) | {"references": _references(row | each)}
        for each in instances
    ]


def _question(question: object, row: Row) -> list[Row]:
    context = _first(row, ["context", "passage"])
    return [_text_or_conversation(_joined(context, question) if context else question, row)]


# The first shape whose field is filled in reads the row.
_SHAPES: list[tuple[tuple[str, ...], Callable[[Any, Row], list[Row]]]] = [
    (_CONVERSATIONS, lambda value, row: [_conversation(value)]),
    (("turns",), _turns),
    (("prompt",), lambda value, row: [_text_or_conversation(value, row)]),
    (("instruction",), _instruction),
    (_TEXTS, _question),
]


def _text_or_conversation(value: object, row: Row) -> Row:
    return _conversation(value) if isinstance(value, list) else _text(value, row)


def _text(value: object, row: Row) -> Row:
    if not valid_text(value, "the prompt").strip():
        raise RequestError("is empty", "the prompt")
    return {"prompt": value} if _is_raw(row) else {"messages": [_user(str(value))]}


def _is_raw(row: Row) -> bool:
    return row.get("mode") == "raw" or any(name in row for name in _MARKS_OF_RAW_TEXT)


def _conversation(raw: object) -> Row:
    messages = Chat.parse([_message(each) for each in raw] if isinstance(raw, list) else raw).messages
    if messages[-1]["role"] != "assistant":
        return {"messages": messages}
    if len(messages) == 1:
        raise RequestError("hold only the assistant's answer, and nothing to send", "messages")
    return {"messages": messages[:-1], "last_answer": messages[-1]["content"]}


def _message(raw: object) -> object:
    if not isinstance(raw, dict):
        return raw
    fields = {field_name(name): value for name, value in raw.items()}
    role = str(_first(fields, ["role", "from"])).lower()
    content = _first(fields, ["content", "value"], blank=True)
    if not content and (each := _first(fields, ["function_call", "tool_calls"])):
        content = json.dumps(each, ensure_ascii=False)
    return {"role": _ROLES.get(role, role), "content": content}


def _completed(parts: Row, row: Row, options: ReadOptions) -> Row:
    """A shape's prompt, with what any shape may have beside it."""
    if options.reference_field:
        parts["references"] = _reference_texts(row[field_name(options.reference_field)])
    parts.setdefault("references", _references(row) or _reference_texts(parts.get("last_answer")))
    if "parameters" not in parts:
        loose = {
            name: _with_decimal_point(name, row[name]) for name in row.keys() & _LOOSE_PARAMETERS if row[name] != ""
        }
        parts["parameters"] = clean(loose) | clean(row.get("parameters") or None)
    kept = {
        name: value for name, value in parts["parameters"].items() if ALIASES.get(name, name) not in ("n", "logprobs")
    }
    parts["parameters"] = clean(kept)
    if system := _first(row, ["system", "system_prompt"]):
        if "messages" in parts:
            parts["messages"] = with_system(parts["messages"], valid_text(system, "system"))
        else:
            parts["system"] = system
    return parts


def _with_decimal_point(name: str, cell: object) -> object:
    """No fractional parameter reaches a thousand, so a comma in one is a spreadsheet's decimal comma."""
    is_fractional = name in Params.model_fields and Params.model_fields[name].annotation is float
    return cell.replace(",", ".") if is_fractional and isinstance(cell, str) else cell


def _references(row: Row) -> list[str]:
    also_correct = row.get("correct_answers")
    others = [each.strip() for each in also_correct.split("; ")] if isinstance(also_correct, str) else also_correct
    return list(dict.fromkeys(_reference_texts(_first(row, _REFERENCES)) + _reference_texts(others)))


def _reference_texts(value: object) -> list[str]:
    if isinstance(value, list):
        return [text for each in value for text in _reference_texts(each)]
    if isinstance(value, dict) and "role" in value:
        return _reference_texts(value.get("content"))
    if isinstance(value, dict) and "answer_start" in value:  # SQuAD
        return _reference_texts(value.get("text"))
    text = as_text(value)
    return [text] if text.strip() else []


def _first(row: Row, names: Any, *, blank: bool = False) -> Any:
    with_result = (row[name] for name in names if row.get(name) not in (None, []))
    return next((value for value in with_result if blank or not isinstance(value, str) or value.strip()), None)


def _joined(*parts: object) -> str:
    return "\n\n".join(filter(None, map(as_text, parts)))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
