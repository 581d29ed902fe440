"""Checks of a reading that go by the rows' values. What is unclear is a question, and what is only suspect a note."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from evals.datasets.formats import Understood
from evals.datasets.layouts import NAMES
from evals.datasets.references import is_bare_text, texts_of
from evals.datasets.roles import PROMPT, REFERENCE
from evals.types.mapping import FieldMapping
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text, field_name
from handler_core.wording import Hint

_SHORT_BYTES = 40  # a class or a short answer
_FEW_CLASSES = 5
_MANY_CLASHES = 0.1  # of the rows; fewer may be a file's own noise
_ENDINGS_OF_IDS = ("id", "idx", "index", "uid", "uuid", "key", "at", "date", "time", "timestamp", "annotator")
_IN_A_TEMPLATE = Hint("To send it, put it in the prompt", "template")


def doubts_about(rows: list[Understood], stated: FieldMapping, *, has_template: bool) -> list[Note]:
    """Raises the first question that the rows leave open."""
    is_prompt_stated = has_template or bool(stated.prompt)
    if not is_prompt_stated:
        _ask_about_rival_questions(rows)
        _ask_about_unseen_options(rows)
    notes = []
    if not stated.answer_paths:
        notes = [*_missed_references(rows, may_ask=not is_prompt_stated), *_rival_references(rows)]
    return [*notes, *_clashes(rows, may_ask=not is_prompt_stated), *_unused_texts(rows)]


def _ask_about_rival_questions(rows: list[Understood]) -> None:
    """One of two questions may be the other's answer. One that most rows share is an instruction."""
    sent = [name for name in NAMES.questions if any(read.row.roles.get(name) == PROMPT for read in rows)]
    varying = [name for name in sent if len({_text(read, name) for read in rows}) > max(1, len(rows) / 2)]
    if both := [read for read in rows if sum(read.row.roles.get(name) == PROMPT for name in varying) > 1]:
        hint = Hint("Say which", "prompt_field", tuple(varying), Hint("To send both, give their layout", "template"))
        raise _question(f"Which field is the prompt: {' or '.join(varying)}?", both, varying, hint)


def _ask_about_unseen_options(rows: list[Understood]) -> None:
    """The answers are letters that the prompts do not have, and an unused field has them."""
    cases = [read.cases[0] for read in rows]
    if any(case.options or not re.fullmatch(r"[a-jA-J]", "".join(case.references)) for case in cases):
        return
    for name in rows[0].row.unused:
        if all(_lists_letters(_text(read, name)) and not _lists_letters(read.cases[0].question) for read in rows):
            hint = Hint("Send it", "template", (_template([*rows[0].row.parts, name]),))
            raise _question(
                f"The answers are letters, and no prompt has options. Are they in {name}?", rows, [name], hint
            )


def _lists_letters(text: str) -> bool:
    return {"a", "b"} <= {*re.findall(r"\w+", text.casefold())}


def _template(parts: list[str]) -> str:
    return FieldMapping(prompt=parts).template


def _missed_references(rows: list[Understood], *, may_ask: bool) -> Iterator[Note]:
    """No row has a reference, and an unused field may be one.

    Its name says so. Or the user had to name the prompt's field, and then ours are not the file's words.
    """
    if any(case.references or case.assertions or case.test for read in rows for case in read.cases):
        return
    words = {name for names in NAMES.certainty for name in names}
    if names := [name for name in rows[0].row.unused if words & {*name.split("_")} and name not in NAMES.comments]:
        no_answer = Hint(
            "If none is, name the prompt's column", "prompt_field", tuple(rows[0].row.parts[-1:]) or (None,)
        )
        hint = Hint("Name it, or a path in it,", "reference_field", tuple(names[:4]), no_answer if may_ask else None)
        claim = f"No reference was found. Is {' or '.join(names[:4])} the right answer?"
        if may_ask:
            raise _question(claim, rows, names[:4], hint)
        yield Note(claim, hint, "unused_column")
    elif not may_ask and (names := _unused_columns(rows)):
        hint = Hint("If a column has the right answers, name it", "reference_field", tuple(names[:4]))
        yield Note("No reference was found.", hint)


def _unused_columns(rows: list[Understood]) -> list[str]:
    """As the file writes them, the last first, since answers mostly follow their prompts."""
    unused = {name for read in rows for name in read.row.unused if _may_be_input(name)}
    return [name for name in reversed(rows[0].cases[0].columns) if field_name(name) in unused]


def _other_classes(rows: list[Understood], taken: str) -> list[str]:
    """Beside a bare text, any field with a few short values may be its class, unless one is named as such."""
    if taken in NAMES.labels or not is_bare_text(rows[0].row) or _kind(rows, taken) != "short":
        return []
    counts = {name: len({_text(read, name) for read in rows}) for name in rows[0].row.unused if _may_be_input(name)}
    return [name for name, count in counts.items() if 1 < count <= len(rows) / 2 and _kind(rows, name) == "short"]


def _rival_references(rows: list[Understood]) -> Iterator[Note]:
    candidates = {*NAMES.answers, *NAMES.labels}
    pairs: dict[tuple[str, str], list[Understood]] = defaultdict(list)
    for read in rows:
        taken = next((name for name, role in read.row.roles.items() if role == REFERENCE), None)
        for other in sorted(read.row.unused.keys() & candidates) if taken and not read.readings else ():
            pairs[str(taken), other].append(read)
    for taken in [name for name, role in rows[0].row.roles.items() if role == REFERENCE][:1]:
        yield from (_could_be(taken, other) for other in _other_classes(rows, taken))
    for (taken, other), both in pairs.items():
        differing = [read for read in both if not _agree(read.row.fields[taken], read.row.fields[other])]
        kinds = {_kind(both, taken), _kind(both, other)}
        if not differing or (len(kinds) > 1 and 2 * len(differing) <= len(both)):
            continue
        certainty, other_certainty = NAMES.certainty_of(taken), NAMES.certainty_of(other)
        is_passed_over_label = other in NAMES.certainty[-1] and taken not in NAMES.labels
        hint = Hint("Say which", "reference_field", (taken, other))
        if (
            (len(kinds) == 1 and other_certainty >= certainty)
            or (other in NAMES.certainty[0] and other_certainty > certainty)
            or (is_passed_over_label and is_bare_text(both[0].row))
        ):
            raise _question(f"Which field is the right answer: {taken} or {other}?", differing, [taken, other], hint)
        if is_passed_over_label:
            yield _could_be(taken, other)


def _could_be(taken: str, other: str) -> Note:
    hint = Hint("Say which", "reference_field", (taken, other))
    return Note(f"{taken} was taken as the right answer, and {other} could be too.", hint, "unused_column")


def _clashes(rows: list[Understood], *, may_ask: bool) -> Iterator[Note]:
    """Rows with one prompt and different answers, which an unused field tells apart."""
    by_prompt: dict[str, list[Understood]] = defaultdict(list)
    for read in rows:
        if (case := read.cases[0]).references and case.question:
            by_prompt[case.transcript].append(read)
    clashing = [group for group in by_prompt.values() if len({_answer(read) for read in group}) > 1]
    told_apart: dict[str, list[list[Understood]]] = defaultdict(list)
    for group in clashing:
        for name in dict.fromkeys(name for read in group for name in read.row.unused if _may_be_input(name)):
            answers = {(_text(read, name), _answer(read)) for read in group}
            if len(answers) == len(dict(answers)):
                told_apart[name].append(group)
    sizes = Counter({name: sum(map(len, groups)) for name, groups in told_apart.items()})
    for name in sorted(sizes, key=lambda name: (-sizes[name], -_length(told_apart[name][0], name)))[:1]:
        claim = f"{sizes[name]:,} rows share a prompt and differ in their answer. The field {name} tells them apart"
        if may_ask and sizes[name] >= _MANY_CLASHES * len(rows):
            shown = list({_answer(read): read for read in told_apart[name][0]}.values())
            parts = shown[0].row.parts
            leave_out = Hint("If it is not, name the prompt's column", "prompt_field", tuple(parts[-1:]) or (None,))
            hint = Hint("Send it", "template", (_template([name, *parts]) if parts else None,), leave_out)
            answers_of = [field for field, role in shown[0].row.roles.items() if role == REFERENCE]
            raise _question(f"{claim}. Is it a part of the prompt?", shown, [*parts[-1:], name, *answers_of], hint)
        yield Note(f"{claim}, and is not sent.", _IN_A_TEMPLATE, "unused_column")


def _unused_texts(rows: list[Understood]) -> Iterator[Note]:
    values: dict[str, list[tuple[Understood, str]]] = defaultdict(list)
    for read in rows:
        for name, value in read.row.unused.items():
            values[name].append((read, " ".join(_strings(value))))
    for name, found in values.items():
        texts = [text for _, text in found]
        if name in NAMES.checks:
            yield Note(
                f"The rows' checks in {name} were not applied, so no score says whether a reply passes them.",
                Hint("Apply them by a function of your own", "scorers"),
                "unapplied_checks",
            )
        elif _may_be_input(name) and (len({*texts}) > 1 or len(rows) == 1) and _looks_like_input(name, found):
            claim = f"The field {name} holds a text that differs by row, and is not sent: {texts[0][:60]!r}."
            yield Note(claim, _IN_A_TEMPLATE, "unused_column")


def _looks_like_input(name: str, found: list[tuple[Understood, str]]) -> bool:
    """It is long, or named like a part of a prompt, or points at the words that a class is asked for."""
    texts = [text for _, text in found]
    if not any(texts) or all("://" in text[:10] for text in texts):
        return False
    is_long = median(len(text.encode(errors="replace")) for text in texts) > _SHORT_BYTES
    if 2 * sum(text.casefold() in read.cases[0].transcript.casefold() for read, text in found) > len(found):
        answers = {_answer(read) for read, _ in found}
        return not is_long and 1 < len(answers) <= min(_FEW_CLASSES, len(found) / 2)
    return is_long or name.rpartition("_")[2].removesuffix("s") in (*NAMES.turn_parts, "option", "choice")


def _may_be_input(name: str) -> bool:
    is_id = name.rpartition("_")[2] in _ENDINGS_OF_IDS or name.startswith(("unnamed", "column_1"))
    return not is_id and name not in (*NAMES.comments, *NAMES.answers, *NAMES.labels)


def _question(text: str, rows: list[Understood], names: list[str], hint: Hint) -> RequestError:
    lines = [
        f"  row {read.cases[0].id[:40]}: " + ", ".join(f"{name} = {_text(read, name)[:80]!r}" for name in names)
        for read in rows[:2]
    ]
    return RequestError("\n".join([text, *lines]), hint=hint)


def _text(read: Understood, name: str) -> str:
    return as_text(read.row.fields.get(name))


def _answer(read: Understood) -> frozenset[str]:
    return frozenset(reference.strip().casefold() for reference in read.cases[0].references)


def _agree(one: Any, other: Any) -> bool:
    """A worked answer agrees with the result that it holds."""
    ones, others = ([text.strip().casefold() for text in texts_of(value)] for value in (one, other))
    pairs = (sorted((first, second), key=len) for first in ones for second in others)
    return any(short == long or (len(long) > _SHORT_BYTES and short in long) for short, long in pairs)


def _length(rows: list[Understood], name: str) -> float:
    return median(len(_text(read, name).encode(errors="replace")) for read in rows)


def _kind(rows: list[Understood], name: str) -> str:
    if all(_text(read, name).strip(" -").replace(".", "").isdigit() for read in rows):
        return "number"
    return "short" if _length(rows, name) <= _SHORT_BYTES else "long"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif isinstance(value, str):
        yield value
