"""What counts as a right answer to a row: its references, its tests and its assertions."""

import re
from typing import Any

from evals.datasets.cells import is_filled, parse_cell, texts_in_cell
from evals.datasets.conversations import answer_of, is_assistants, is_message, is_reply
from evals.datasets.layouts import NAMES
from evals.datasets.roles import LEFT_OUT, REFERENCE, VERDICT, Row
from evals.datasets.shapes import leaves
from evals.types.mapping import FieldMapping
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text, field_name
from handler_core.wording import Hint, list_names

HIDDEN = "-1"  # the label of every row in a test split whose answers are withheld
THRESHOLDS = ("_threshold", "threshold")
_SEVERAL = ("answers", "references", "targets", "correct_answers", "ground_truths")
_VERDICTS = {"true": True, "1": True, "false": False, "0": False}
_REPLIES = ("completion", "response", "output")
_ASSERTION = re.compile(r"([a-z]+(?:-[a-z]+)*)(?:\(([\d.]+)\))?(?::(?!//)\s*(.*))?", re.DOTALL)


def read_references(row: Row, last_answer: str | None, mapping: FieldMapping) -> dict[str, Any]:
    """The `references` of a case, and its `labels` where all of several classes are wanted."""
    if mapping.record:  # its values get their types from the whole column
        values = {path: row.take(REFERENCE, field_name(path)) for path in mapping.record}
        return {"references": [as_text(values)] if any(map(is_filled, values.values())) else []}
    if mapping.sequence:
        value = row.take(REFERENCE, field_name(mapping.sequence))
        return {"references": [] if value is None else [as_text(texts_in_cell(value) or value)]}
    if mapping.labels:
        return _all_wanted(row, field_name(mapping.labels))
    if len(names := [*map(field_name, mapping.reference)]) == 1 and names[0] in (*NAMES.labels, *NAMES.topics):
        return _classes(row, names[0])
    has_reference = names or row.find(name for name in NAMES.answers if name not in _REPLIES)
    if not has_reference and (last_answer or row.find(_REPLIES)) and _is_rejected(row):
        row.take(LEFT_OUT, *_REPLIES)
        row.notes.append("A reply that is labelled false is no reference.")
        return {"references": []}
    fields = [[name] for name in names] or [NAMES.answers, ["correct_answers"]]
    references = [text for choices in fields for text in texts_of(_take_answers(row, *choices))]
    if not (references or names or last_answer):
        labels = [*NAMES.labels, *(NAMES.topics if is_bare_text(row) else ())]
        if name := row.find(labels) or next((name for name in labels if row.fields.get(name) == []), None):
            return _classes(row, name)
    lists = (name for name in names or NAMES.answers if name != "references" and _is_empty_list(row.fields.get(name)))
    if not (references or last_answer) and (name := next(lists, None)):
        row.roles[name] = REFERENCE
        return {"references": [], "is_unanswerable": True}
    return {"references": list(dict.fromkeys(references or ([] if names else texts_of(last_answer))))}


def _is_empty_list(value: object) -> bool:
    return value in ([], "[]") or (isinstance(value, dict) and value.get("text") == [])


def is_bare_text(row: Row) -> bool:
    """Tell whether a row's prompt is a text that asks nothing."""
    return bool(row.roles.keys() & {*NAMES.texts}) and not row.find([*NAMES.questions, *NAMES.instructions])


def _classes(row: Row, name: str) -> dict[str, Any]:
    value = row.fields.get(name)
    if name in NAMES.several_labels or isinstance(value, list) or texts_in_cell(value):
        return _all_wanted(row, name)
    return {"references": texts_of(row.take(REFERENCE, name))}


def _all_wanted(row: Row, name: str) -> dict[str, Any]:
    """A cell may list them as Python does, or with commas or the like between them."""
    value, row.roles[name] = row.fields.get(name), REFERENCE
    if isinstance(value, str):
        value = parse_cell(value, name) if value.lstrip().startswith("[") else re.split(r"[,;|\n]", value)
    if isinstance(value, list) and any(isinstance(entry, dict | list) for entry in value):
        return {"references": [as_text(value)]}
    labels = [text.strip() for text in texts_of(value)]
    if len(labels) > 2 and {*labels} <= {"0", "1"}:
        raise RequestError("holds a 0 or a 1 for each class. List the classes by their names.", name)
    labels = list(dict.fromkeys(labels))
    return {"references": [", ".join(labels)] if labels else [], "labels": None if value is None else labels}


def texts_of(value: object) -> list[str]:
    """A list gives several right answers, unless it is a conversation or a list of objects."""
    if isinstance(value, list) and value and all(map(is_message, value)):
        return texts_of(answer_of(value[-1]))
    if isinstance(value, list) and not all(isinstance(item, dict) and "answer_start" not in item for item in value):
        return [text for item in value for text in texts_of(item)]
    if is_assistants(value):  # a record may well have a role and a text
        return texts_of(answer_of(value))
    if isinstance(value, dict) and "answer_start" in value:  # SQuAD
        if "text" not in value:
            raise RequestError(
                f"has no text; it has {list_names(value)}", "the answer", Hint("Name a path in it", "reference_field")
            )
        return texts_of(value["text"])
    if isinstance(value, dict) and {"aliases", "value"} <= value.keys():  # TriviaQA
        return texts_of([value["value"], value["aliases"]])
    if isinstance(value, dict) and (turns := [leaf for _, leaf in leaves("", value) if is_reply(leaf)]):
        return texts_of(turns[0])  # a server's whole response
    return [as_text(value)] if is_filled(value) else []


def read_tests(row: Row) -> tuple[str, list[str]]:
    """The code that tests a reply, and those of its asserts that the prompt shows, as MBPP's does."""
    asserts = row.take_structure("tests", "test_list")
    if asserts is None:
        return (row.take("tests", "test") or "") if isinstance(row.fields.get("test"), str) else "", []
    if not isinstance(asserts, list) or not all(isinstance(statement, str) for statement in asserts):
        raise RequestError("should be a list of assert statements", "test_list")
    setup = texts_of(row.take("tests", "test_imports")) + texts_of(row.take("tests", "test_setup_code"))
    return "\n".join(setup + asserts), asserts


def read_assertions(row: Row) -> list[dict[str, Any]]:
    """Read promptfoo's `assert` list and `__expected` cells. The scorer checks their kinds."""
    listed = row.take_structure("assertions", "assert", "assertions") or []
    if not isinstance(listed, list) or not all(isinstance(assertion, dict) for assertion in listed):
        raise RequestError("should be a list of {type, value} objects", "assert")
    cells = [row.take("assertions", name) for name in row.fields if re.fullmatch(r"_expected\d*", name)]
    if assertions := listed + [_assertion_of(as_text(cell)) for cell in cells if cell is not None]:
        row.take("assertions", *THRESHOLDS)
    return assertions


def _take_answers(row: Row, *names: str) -> object:
    """A list may be the one answer, or several right ones. Where the column's name does not tell, a note does."""
    name, value = str(row.find(names)), row.take(REFERENCE, *names)
    is_text_of_list = isinstance(value, str) and re.match(r"""\s*[\[{]\s*['"]|\[\]$""", value)
    is_saved_by_pandas = is_text_of_list and value.startswith("['") and len(texts_in_cell(value) or ()) == 1
    if is_saved_by_pandas or (is_text_of_list and name in _SEVERAL):
        return parse_cell(value, name)
    if name == "correct_answers" and isinstance(value, str):  # TruthfulQA
        return [answer.strip() for answer in value.split("; ")]
    if is_text_of_list and value.lstrip().startswith("[") and value != "[]":
        row.notes.append(f"{name} holds a list as text, which is one reference. If any item is right, name it answers.")
    if isinstance(value, list) and len(value) > 1 and isinstance(value[0], str) and name in _REPLIES:
        row.notes.append(f"{name} is a list, of which any item is right. If the whole is the answer, write it as text.")
    return value


def _assertion_of(cell: str) -> dict[str, Any]:
    """`type: value`, a type alone, or else the text that the reply must equal."""
    found = _ASSERTION.fullmatch(cell.strip())
    if not found or (found[3] is None and not found[1].removeprefix("not-").startswith(("is-", "contains-"))):
        return {"type": "equals", "value": cell}
    return {"type": found[1], "value": found[3]} | ({"threshold": found[2]} if found[2] else {})


def _is_rejected(row: Row) -> bool:
    """KTO's label, which says whether the row's reply is a good one."""
    name = row.find(["label", "kto_tag"])
    verdict = _VERDICTS.get(as_text(row.fields[name]).strip().lower()) if name else None
    if name and verdict is not None:
        row.take(VERDICT, name)
    return verdict is False
