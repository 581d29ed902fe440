"""From a row to cases, by the mapping, and by the names of its fields for the roles that it leaves out."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from evals.datasets.cells import as_prose, texts_in_cell
from evals.datasets.choices import Readings, read_choices
from evals.datasets.conversations import is_conversation, read_conversation, read_history, text_in
from evals.datasets.layouts import NAMES, Layout
from evals.datasets.options import ReadOptions
from evals.datasets.paths import NestedRow, has, root_of
from evals.datasets.references import HIDDEN, read_assertions, read_references, read_tests, texts_of
from evals.datasets.roles import FIELDS, LEFT_OUT, PROMPT, PROMPT_AND_REFERENCE, REFERENCE, REPLIES, SYSTEM, Row
from evals.datasets.user_turn import mapped_user_turn, read_user_turn
from evals.types.cases import ID_FIELDS, Case, fields_of
from evals.types.mapping import FieldMapping
from evals.types.sets import CLASSES
from handler_core.errors import RequestError
from handler_core.params import ALIASES, Params, clean, group_of, is_parameter
from handler_core.prompts.fields import as_text, field_name, fields_in, fill
from handler_core.prompts.recipe import with_system
from handler_core.serving.handler_requests import read_inputs
from handler_core.serving.openai_format import constraint_of_format
from handler_core.settings import Limits
from handler_core.turns.messages import valid_text
from handler_core.wording import Hint, list_names

Parts = dict[str, Any]  # some fields of a case

_SYSTEM_PROMPTS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_MARKS_OF_RAW_TEXT = ("completion", "entry_point", "canonical_solution")
# Beside a prompt, `seed`, `n` or `choices` usually belong to the data set. In `parameters`, any name counts.
_SAMPLING = {name for name in Params.model_fields if group_of(name) in ("basic", "sampling")}
_LOOSE_PARAMETERS = _SAMPLING - {"seed"} | {"stop", "max_tokens"}


@dataclass
class Understood:
    cases: list[Case]
    row: Row
    readings: Readings | None = None  # of a multiple-choice answer, which only the whole file can settle


@dataclass(frozen=True)
class Reading:
    """The options and findings that hold for all rows of a file."""

    options: ReadOptions
    limits: Limits
    layout: Layout
    list_columns: frozenset[str]  # of a table, whose cells spell out lists

    @cached_property
    def mapping(self) -> FieldMapping:
        return self.options.mapping.over(self.layout.mapping)


def understand(raw: Any, number: str, reading: Reading) -> Understood:
    options, mapping = reading.options, reading.mapping
    columns = _columns(raw, reading.layout)
    for template in filter(None, options.templates):
        fill(template, {CLASSES: ""} | columns)
    if is_stored_case(raw) and not (options.mapping.prompt or options.mapping.states_reference):
        return Understood([_case(raw)], Row({}, reading.limits))
    row = _row(columns, reading)
    test, shown_asserts = read_tests(row)
    prompts = _prompts(row, reading)
    readings = None
    if len(prompts) == 1 and "text" in prompts[0]:
        if shown_asserts:
            prompts[0]["text"] += "\n\nYour code should pass these tests:\n\n" + "\n".join(shown_asserts)
            prompts[0]["last_answer"] = as_text(row.take(REFERENCE, "code"))
        readings = _add_choices(prompts[0], row, mapping)
    id = row.take("id", *(_names(mapping.id, *ID_FIELDS)))
    if "prefill" in row:
        row.roles["prefill"] = "prefill"
    schema = row.take_structure("schema", "schema", "answer_schema")
    contexts = [as_prose(row.fields.get(field_name(path)) or "") for path in mapping.context]
    common = {
        "id": number if id is None else valid_text(str(id).strip(), "id"),
        "columns": columns,
        "prefill": row.fields.get("prefill") or "",
        "follow_ups": row.take_structure("later turns", "follow_ups") or [],
        "tools": row.take_structure("tools", *_names(mapping.tools, "tools", "functions")) or [],
        "context": "\n\n".join(dict.fromkeys(filter(None, contexts))),
        "test": test,
        "entry_point": row.take("tests", "entry_point") or "",
        "answer_schema": schema if isinstance(schema, dict) else None,
        "assertions": read_assertions(row),
        "parent": raw.parent if isinstance(raw, NestedRow) else "",
    }
    cases = [_case(common | _completed(parts, row, mapping)) for parts in prompts]
    if not isinstance(schema, dict):
        row.roles.pop("schema", None)
    if None not in options.templates:
        row.roles = {name: role for name, role in row.roles.items() if role != PROMPT}
    for template in filter(None, options.templates):
        row.roles = dict.fromkeys(fields_in(template), "template") | row.roles
    return Understood(cases, row, readings)


def _case(fields: Parts) -> Case:
    try:
        case = Case.model_validate(fields)
    except ValidationError as error:
        raise RequestError.from_validation(error) from None
    valid_text(json.dumps(fields, ensure_ascii=False), "the row")
    return case


def is_stored_case(raw: object) -> bool:
    return isinstance(raw, dict) and {"id", "references"} <= raw.keys() and isinstance(raw.get("columns"), dict)


def _names(mapped: str, *usual: str) -> tuple[str, ...]:
    return (field_name(mapped),) if mapped else usual


def _row(columns: dict[str, Any], reading: Reading) -> Row:
    for path in reading.options.mapping.paths:
        if not (fields_in(path) or has(columns, path) or has(columns, root_of(path))):
            raise RequestError(f"has no field {path[:60]!r}; it has {list_names(columns)}")
    lists = {name: texts_in_cell(columns.get(name)) or columns.get(name) for name in reading.list_columns}
    row = Row(_without_batch_body(columns | lists), reading.limits)
    row.add_paths(path for path in [*reading.mapping.paths, *reading.options.replies] if not fields_in(path))
    used = {*map(field_name, reading.mapping.paths)}
    row.roles = {name: LEFT_OUT for name in map(field_name, reading.mapping.unused) if name not in used}
    opened = (keys[0] for keys in reading.layout.inside)
    row.roles |= {field_name(name): FIELDS for name in opened if isinstance(columns.get(name), dict)}
    row.roles |= {name: REPLIES for name in map(field_name, reading.options.replies) if name not in used}
    return row


def _columns(raw: Any, layout: Layout) -> dict[str, Any]:
    if isinstance(raw, str | list):
        return {"prompt": raw}
    if not isinstance(raw, dict):
        raise RequestError("should be an object, a conversation or a string")
    if is_stored_case(raw):
        return dict(raw["columns"])
    columns = dict(raw)
    for keys in layout.inside:
        inner: Any = raw
        for key in keys:
            inner = inner.get(key) if isinstance(inner, dict) else None
        if isinstance(inner, dict):
            columns |= inner
    return columns


def _without_batch_body(columns: dict[str, Any]) -> dict[str, Any]:
    others = {name: value for name, value in columns.items() if name != "body"}
    if isinstance(body := columns.get("body"), dict):  # OpenAI's batch format
        given = {name: value for name, value in body.items() if is_parameter(name) and name != "logprobs"}
        parameters = given | constraint_of_format(body.get("response_format"))
        rest = {name: value for name, value in body.items() if name not in (*given, "response_format")}
        return others | rest | {"parameters": parameters, "mode": "chat" if "messages" in body else "raw"}
    return columns


def _prompts(row: Row, reading: Reading) -> list[Parts]:
    """Return a row's prompts. Each has `messages`, a raw `prompt`, or a `text` that will become one of them."""
    try:
        return _own_prompts(row, reading)
    except RequestError:
        if None in reading.options.templates:
            raise
        return [{"text": ""}]


def _own_prompts(row: Row, reading: Reading) -> list[Parts]:
    options, mapping = reading.options, reading.mapping
    if mapping.prompt:
        return [_mapped_prompt(row, mapping)]
    if row.take(PROMPT, "inputs") is not None:  # a logged request, in which a last assistant message is continued
        row.roles |= {name: "parameters" for name in row.fields if is_parameter(name) or name == "parameters"}
        request = row.fields | {"parameters": row.take_structure("parameters", "parameters")}
        return [
            fields_of(handler_input.prompt) | {"parameters": handler_input.parameters}
            for handler_input in read_inputs(request, options.profile, row.limits)
        ]
    if (conversation := row.take_structure(PROMPT, *NAMES.conversations)) is not None:
        return [read_conversation(conversation)]
    if (turns := row.take_structure(PROMPT, "turns")) is not None:
        return [_turns(turns, row)]
    chosen = row.fields.get("chosen")
    if isinstance(chosen, list) and len(chosen) > 1 and not isinstance(row.fields.get("prompt"), list):
        row.take(PROMPT, "prompt")  # DPO repeats it in the conversation
        return [read_conversation(row.take(PROMPT_AND_REFERENCE, "chosen"))]
    if name := _conversation_in(row):
        return [read_conversation(row.take(PROMPT, name))]
    if (instances := row.take_structure(PROMPT_AND_REFERENCE, "instances")) is not None:
        if not isinstance(instances, list) or not all(isinstance(instance, dict) for instance in instances):
            raise RequestError("should be a list of {input, output} objects", "instances")
        row.take(PROMPT, *NAMES.instructions)
        rows = [Row(row.fields | instance, row.limits) for instance in instances]
        return [read_user_turn(inner, mapping) | read_references(inner, None, FieldMapping()) for inner in rows]
    return [read_user_turn(row, mapping)]


def _conversation_in(row: Row) -> str | None:
    """Name the field that is the row's conversation. Beside a question that it lacks, it is only the earlier turns."""
    names = [name for name in row.unused if is_conversation(row.fields[name]) and name not in NAMES.comments]
    question = row.find(name for name in (*NAMES.questions, *NAMES.instructions, "input") if name not in names)
    if not question or {*names} & {*NAMES.questions, "input"}:
        if len(names) > 1 and not (names := [name for name in names if name in (*NAMES.questions, "input")]):
            raise RequestError("has several conversations", hint=Hint("Name the one to send", "prompt_field"))
        return next(iter(names), None)
    for name in names[:1]:
        sent = read_conversation(row.fields[name])["messages"]
        if as_text(row.fields[question]).strip() in sent[-1]["content"]:
            row.take(PROMPT, question)
            return name
    return None


def _turns(turns: object, row: Row) -> Parts:
    if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns) or not turns:
        return read_conversation(turns)
    given = row.take(REFERENCE, *NAMES.answers)
    is_by_turn = isinstance(given, list) and len(given) <= len(turns)
    references = given if is_by_turn else [None] * (len(turns) - 1) + [given]
    each = [texts_of(reference) for reference in [*references, *[None] * len(turns)][: len(turns)]]
    follow_ups = [{"content": turn, "references": own} for turn, own in zip(turns[1:], each[1:], strict=True)]
    return {"messages": [{"role": "user", "content": turns[0]}], "follow_ups": follow_ups, "references": each[0]}


def _mapped_prompt(row: Row, mapping: FieldMapping) -> Parts:
    name = field_name(mapping.prompt[0])
    if len(mapping.prompt) == 1:
        value = row.take_structure(PROMPT, name) if name in NAMES.conversations else row.take(PROMPT, name)
        if is_conversation(value) or (isinstance(value, list) and any(map(is_conversation, value))):
            return read_conversation(value)
        if isinstance(value, dict):
            raise RequestError(f"is an object. Name one of its fields: {list_names(value)}", "the prompt")
    if not (text := mapped_user_turn(row, mapping)).strip():
        raise RequestError("is empty", "the prompt")
    return {"text": text}


def _add_choices(parts: Parts, row: Row, mapping: FieldMapping) -> Readings | None:
    """Add a row's options to its prompt.

    Without a question only a list counts, since columns named a and b may be anything.
    """
    mapped = [*map(field_name, mapping.options)]
    row.roles |= dict.fromkeys(row.fields.keys() & {*map(field_name, mapping.answer_paths)}, REFERENCE)
    choices = read_choices(row, mapped) if parts["text"] or row.find([*mapped, "choices", "options"]) else None
    if choices is None:
        return None
    parts |= {"text": parts["text"] and choices.shown_after(parts["text"]), "options": choices.texts, "references": []}
    names = [*map(field_name, mapping.reference)] or [*NAMES.answers, *NAMES.labels]
    answer = None if choices.marked_right or not mapping.has_reference else row.take(REFERENCE, *names)
    if as_text(answer).strip() == HIDDEN and HIDDEN not in choices.texts:
        answer = None
        row.notes.append(f"The answer is {HIDDEN}, as in a test split whose answers are hidden, so it is no reference.")
    readings = choices.readings(answer) if answer is not None or choices.marked_right else None
    if readings and any(len(right) > 1 for right in readings.values()):
        row.notes.append("Several options are right. A reply should pick one of them: picking several is wrong.")
    return readings


def _completed(parts: Parts, row: Row, mapping: FieldMapping) -> Parts:
    """A prompt, with what any row may have beside it."""
    if mapping.answer_after and "text" in parts:
        parts |= _split_at(mapping.answer_after, parts.pop("text"))
    if not mapping.has_reference:
        parts["references"] = []
    elif "references" not in parts or (mapping.answer_paths and "options" not in parts):
        parts |= read_references(row, parts.get("last_answer"), mapping)
    if "parameters" not in parts:
        loose = {
            name: _with_decimal_point(name, row.take("parameters", name))
            for name in row.fields.keys() & _LOOSE_PARAMETERS
        }
        parts["parameters"] = clean(loose) | clean(row.take_structure("parameters", "parameters"))
    parts["parameters"] = clean(
        {name: value for name, value in parts["parameters"].items() if ALIASES.get(name, name) not in ("n", "logprobs")}
    )
    mode = row.take("chat or raw", "mode") if row.fields.get("mode") in ("chat", "raw") else None
    if (text := parts.pop("text", None)) is not None:
        earlier = (name for name in row.unused if is_conversation(row.fields[name]) and name not in NAMES.comments)
        history = row.take_structure("earlier turns", "history", *earlier)
        if not history and (mode == "raw" or any(name in row for name in _MARKS_OF_RAW_TEXT)):
            parts["prompt"] = text
        else:
            parts["messages"] = read_history(history) if history else []
            parts["messages"] += [{"role": "user", "content": text}] if text else []
    if system := text_in(row.take(SYSTEM, *_names(mapping.system, *_SYSTEM_PROMPTS))):
        if "messages" in parts:
            parts["messages"] = with_system(parts["messages"], valid_text(system, "system"))
        else:
            parts["system"] = system
    return parts


def _split_at(marker: str, text: str) -> Parts:
    before, found, answer = text.rpartition(marker)
    if not (found and answer.strip()):
        raise RequestError(f"has no answer after {marker!r}")
    return {"prompt": before + marker, "references": [answer.rstrip()]}


def _with_decimal_point(name: str, cell: object) -> object:
    """Read a comma in a fractional parameter as a decimal comma, since none reaches a thousand."""
    is_fractional = name in Params.model_fields and Params.model_fields[name].annotation is float
    return cell.replace(",", ".") if is_fractional and isinstance(cell, str) else cell
