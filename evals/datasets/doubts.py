"""Checks of a reading that go by the rows' values. What is unclear is a question, and what is only suspect a note."""

import re
from collections import defaultdict
from collections.abc import Iterator

from evals.datasets.formats import Understood
from evals.datasets.layouts import NAMES
from evals.datasets.options import ReadOptions
from evals.datasets.references import is_bare_text
from evals.datasets.roles import OPTIONS, PROMPT, REFERENCE
from evals.datasets.values import Column, text_of, unused_columns
from evals.types.mapping import NO_REFERENCE, FieldMapping
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.prompts.fields import field_name
from handler_core.wording import Hint

_SHOWN = 4
_FEW_CLASSES = 5
_MANY_CLASHES = 0.1  # of the rows; fewer may be a file's own noise
_LIKE_THE_REFERENCE = 0.3  # of the rows
_NO_ANSWERS = ("constant", "id", "date", "link")
_MARKER = re.compile(
    r"(?<=\n)[^\W\d][\w ]{0,20}[:：]|(?<=\s)(?:\w+:|[^\w\s\"']{2,}|<\S+>|\[\S+\])(?=\s+\S)|<answer>|\t"
)
_IN_A_TEMPLATE = Hint("If it is a part of the input, put it in the prompt", "template")
_NONE_IS = Hint("If there is no right answer, say so", "reference_field", (NO_REFERENCE,))


def doubts_about(rows: list[Understood], options: ReadOptions, mapping: FieldMapping) -> list[Note]:
    """Raise the first question that the rows leave open. `mapping` is the user's, over that of a known layout."""
    is_prompt_stated = None not in options.templates or bool(options.mapping.prompt)
    unused = [column for column in unused_columns(rows) if column.root not in map(field_name, options.grouping)]
    notes = [_on_checks(root) for root in dict.fromkeys(column.root for column in unused) if root in NAMES.checks]
    unused = [column for column in unused if column.root not in (*NAMES.checks, *NAMES.comments)]
    if not is_prompt_stated:
        _ask_about_rival_questions(rows)
        _ask_about_unseen_options(rows, unused)
    cases = [case for read in rows for case in read.cases]
    if not any(any(case.references_by_turn) or case.assertions or case.test for case in cases):
        return [*notes, *_without_references(rows, unused, options, mapping)]
    if not mapping.states_reference:
        _ask_about_rival_references(rows, unused)
    replies = [column for column in unused if _holds_replies(column)]
    inputs = [column for column in unused if column not in replies and _may_be_input(column)]
    notes += [_on_replies(column) for column in replies if column.differing]
    notes += [] if mapping.states_reference else _other_classes(rows[0], inputs)
    return [*notes, *_clashes(rows, inputs, may_ask=not is_prompt_stated), *_unused_texts(inputs)]


def _without_references(
    rows: list[Understood], unused: list[Column], options: ReadOptions, mapping: FieldMapping
) -> Iterator[Note]:
    """Ask about any field that could be the reference. None is ever advised for the prompt, since it may be that."""
    if not mapping.has_reference or any(REFERENCE in read.row.roles.values() for read in rows[:1]):
        return
    taken_as_ids = [_column(rows, name) for name, role in rows[0].row.roles.items() if role == "id" and not mapping.id]
    unused = [*unused, *(column for column in taken_as_ids if column.kind == "classes")]
    likeliest = sorted(unused, key=_certainty)[::-1]  # of equals the last, since answers mostly follow their prompts
    candidates = [column for column in likeliest if _could_be_reference(column)][:_SHOWN]
    if options.needs_references:
        _ask_about_options_without_answers(rows, options, candidates)
        if not candidates:
            _ask_about_marker(rows)
    offered = candidates or [column for column in likeliest[:_SHOWN] if column.kind not in _NO_ANSWERS]
    if paths := tuple(column.path for column in offered):
        if candidates and options.needs_references:
            claim = f"No reference was found. Is {' or '.join(paths)} the right answer?"
            raise _question(claim, [read for read, _ in candidates[0].cells], candidates, _naming(candidates))
        yield Note(
            "No reference was found.", Hint("If a field has the right answers, name it", "reference_field", paths)
        )


def _naming(candidates: list[Column]) -> Hint:
    """Offer each field, and also the object that several of them make up."""
    paths = [column.path for column in candidates]
    parents = [path.rpartition(".")[0].removesuffix("[]") for path in paths]
    records = [parent for parent in dict.fromkeys(parents) if parent and parents.count(parent) > 1]
    return Hint("Name it", "reference_field", (*records, *paths), _NONE_IS)


def _certainty(column: Column) -> int:
    names = {column.name, column.root, *column.words}
    return max(NAMES.certainty_of(name) + (name in (*NAMES.answers, *NAMES.labels)) for name in names)


def _could_be_reference(column: Column) -> bool:
    if column.kind == "id":  # such as class_id, but not one that numbers the rows
        numbers_rows = len({*column.texts}) == len(column.texts) and any(map(str.isdigit, column.texts[0]))
        return _certainty(column) > 0 and not numbers_rows
    if column.kind in _NO_ANSWERS:
        return column.is_date_in_prompts
    if column.kind != "long" and column.words & {*NAMES.descriptions} and not _certainty(column):
        return column.kind == "classes" and column.is_named_in_prompts
    row = column.cells[0][0].row
    stands_before = [name for name in row.fields if name == column.root or name in row.roles][:1] == [column.root]
    return not (column.kind == "short" and stands_before and column.share_in_prompt > 0.5)  # that is a title


def _ask_about_options_without_answers(rows: list[Understood], options: ReadOptions, candidates: list[Column]) -> None:
    names = [name for name, role in rows[0].row.roles.items() if role == OPTIONS]
    if len(names) > 1 and not options.mapping.options:
        as_options = Hint("If they are options without an answer, say so", "reference_field", (NO_REFERENCE,))
        as_replies = Hint("If they are replies, leave them out", "mapping", ({"unused": names},), as_options)
        hint = Hint(
            "Name the answer", "reference_field", (*(column.path for column in candidates), *names[:2]), as_replies
        )
        claim = f"{' and '.join(names[:2])} look like options, and no answer points to one. What are they?"
        raise _question(claim, rows, [_column(rows, name) for name in names[:2]], hint)


def _ask_about_marker(rows: list[Understood]) -> None:
    """A lone text that was formatted for training has its answer after a marker that every row has."""
    if len(rows) < 2 or len(rows[0].row.parts) != 1:
        return
    texts = [read.cases[0].question for read in rows]
    shared = set.intersection(*({*_MARKER.findall(text)} for text in texts))
    if rows[0].row.parts != ["text"]:  # a prompt has markers of its own, so only an answer on its last line counts
        last_lines = [text.strip().rpartition("\n")[2] for text in texts]
        shared = {
            marker for marker in shared & {"A:", "Answer:"} if all(line.startswith(marker) for line in last_lines)
        }
    for marker in sorted(shared, key=lambda marker: (not marker.endswith((":", "：")), -texts[0].rfind(marker)))[:1]:
        heads, _, tails = zip(*(text.rpartition(marker) for text in texts), strict=True)
        if len({*heads}) > 1 and len({*tails}) > 1:
            marker = f"\n{marker}" if all(f"\n{marker}" in text for text in texts) else marker
            shown = Column(
                "the rest", [(read, text.rpartition(marker)[2]) for read, text in zip(rows, texts, strict=True)]
            )
            hint = Hint("Split the rows there", "answer_after", (marker,), _NONE_IS)
            raise _question(
                f"Every row has {marker.lstrip() or marker!r}. Is the rest its answer?", rows, [shown], hint
            )


def _ask_about_rival_questions(rows: list[Understood]) -> None:
    """One of two questions may be the other's answer. One that most rows share is an instruction."""
    sent = [name for name in NAMES.questions if any(read.row.roles.get(name) == PROMPT for read in rows)]
    varying = [column for name in sent if len({*(column := _column(rows, name)).texts}) > max(1, len(rows) / 2)]
    names = tuple(column.path for column in varying)
    if both := [read for read in rows if sum(read.row.roles.get(name) == PROMPT for name in names) > 1]:
        hint = Hint("Say which", "prompt_field", names, Hint("To send both, give their layout", "template"))
        raise _question(f"Which field is the prompt: {' or '.join(names)}?", both, varying, hint)


def _ask_about_unseen_options(rows: list[Understood], unused: list[Column]) -> None:
    """The answers are letters that the prompts do not have, and an unused field has them."""
    if any(read.cases[0].options or not re.fullmatch(r"[a-jA-J]", "".join(read.cases[0].references)) for read in rows):
        return
    for column in unused:
        if all(_lists_letters(text) and not _lists_letters(read.cases[0].question) for read, text in column.cells):
            hint = Hint("Send it", "template", (FieldMapping(prompt=[*rows[0].row.parts, column.path]).template,))
            claim = f"The answers are letters, and no prompt has options. Are they in {column.path}?"
            raise _question(claim, rows, [column], hint)


def _lists_letters(text: str) -> bool:
    return {"a", "b"} <= {*re.findall(r"\w+", text.casefold())}


def _ask_about_rival_references(rows: list[Understood], unused: list[Column]) -> None:
    """Ask where the reference was chosen by its name, and another field fits as well or better."""
    if any(read.readings for read in rows):
        return
    by_field = defaultdict(list)
    for read in (read for read in rows if read.cases[0].references):
        name = next((name for name, role in read.row.roles.items() if role == REFERENCE), "the last turn")
        by_field[name].append((read, read.cases[0].references[0]))
    for name, cells in by_field.items():
        taken, own = Column(name, cells), {id(read) for read, _ in cells}
        for other in (Column(column.path, [cell for cell in column.cells if id(cell[0]) in own]) for column in unused):
            if other.cells and other.differing and _is_rival(other, taken):
                stated = () if " " in name else (name,)
                hint = Hint("Say which", "reference_field", (*stated, other.path))
                if not stated:
                    hint = Hint(
                        "Say so",
                        "reference_field",
                        (other.path,),
                        Hint("Or leave it out", "mapping", ({"unused": [other.path]},)),
                    )
                raise _question(
                    f"Which field is the right answer: {name} or {other.path}?", other.differing, [taken, other], hint
                )


def _is_rival(other: Column, taken: Column) -> bool:
    certainty, own = NAMES.certainty_of(other.name), NAMES.certainty_of(taken.name)
    is_alike = _family(other) == _family(taken)
    if taken.kind in _NO_ANSWERS and len(taken.cells) > 2 and _could_be_reference(other):
        return other.kind in ("classes", "long") or (other.kind not in _NO_ANSWERS and _certainty(other) > 0)
    if other.words & {*NAMES.certainty[0]} and other.kind not in ("id", "link"):
        return is_alike or (own < len(NAMES.certainty) and 2 * len(other.differing) > len(other.cells))
    noun = other.name.rpartition("_")[2]
    if other.words & {*NAMES.checked} and noun in (*NAMES.answers, *NAMES.labels) and other.kind not in _NO_ANSWERS:
        is_mark = len({*other.texts}) <= 2 and (noun == "correct" or other.agreement < _LIKE_THE_REFERENCE)
        return not is_mark and (other.agreement >= _LIKE_THE_REFERENCE or taken.name in NAMES.replies)
    if other.name in (*NAMES.answers, *NAMES.labels) and other.path.count(".") == 0 and is_alike:
        return certainty >= own or (certainty > 0 and other.agreement >= _LIKE_THE_REFERENCE)
    if taken.name in NAMES.labels or not (is_bare_text(other.cells[0][0].row) or " " in taken.path):
        return False
    return other.name in NAMES.labels or (
        not own and other.kind == "classes" and _could_be_reference(other) and " " not in taken.path
    )


def _other_classes(first: Understood, inputs: list[Column]) -> Iterator[Note]:
    """Point to a second field of classes beside a bare text, unless the reference is named as its label."""
    if is_bare_text(first.row) and not first.row.roles.keys() & {*NAMES.labels}:
        for column in (column for column in inputs if column.kind == "classes" and _could_be_reference(column)):
            hint = Hint("If they are the right answers, say so", "reference_field", (column.path,))
            yield Note(f"The field {column.path} has classes too, and is not used.", hint, "unused_column")


def _family(column: Column) -> str:
    if all(text.strip(" -").replace(".", "").isdigit() for text in column.texts):
        return "number"
    return (
        "long"
        if Column("", column.cells[:1] if column.kind == "constant" else column.cells).kind == "long"
        else "short"
    )


def _holds_replies(column: Column) -> bool:
    return column.name in NAMES.replies or (column.agreement >= _LIKE_THE_REFERENCE and column.kind not in _NO_ANSWERS)


def _on_replies(column: Column) -> Note:
    hint = Hint("Score them beside your model", "sets", ({column.name: {"replies": column.path}, "model": {}},))
    return Note(f"The field {column.path} seems to hold replies that a model once gave.", hint, "logged_replies")


def _on_checks(name: str) -> Note:
    claim = f"The rows' checks in {name} were not applied, so no score says whether a reply passes them."
    return Note(claim, Hint("Apply them by a function of your own", "scorers"), "unapplied_checks")


def _may_be_input(column: Column) -> bool:
    if column.kind in _NO_ANSWERS or column.name in (*NAMES.answers, *NAMES.labels, *NAMES.comments):
        return False
    pairs = {(text, _answer(read)) for read, text in column.cells}
    is_the_answer = len(pairs) == len(dict(pairs)) == len({answer for _, answer in pairs}) <= len(column.cells) / 2
    return not is_the_answer  # in other words, as a label's number is


def _clashes(rows: list[Understood], inputs: list[Column], *, may_ask: bool) -> Iterator[Note]:
    """Find rows with one prompt and different answers, which an unused field tells apart."""
    by_prompt: dict[str, list[Understood]] = defaultdict(list)
    for read in rows:
        if (case := read.cases[0]).references and case.question:
            by_prompt[case.transcript].append(read)
    clashing = [group for group in by_prompt.values() if len({_answer(read) for read in group}) > 1]

    def told_apart(column: Column) -> list[Understood]:
        texts = {id(read): text for read, text in column.cells} if clashing else {}
        pairs = ({(texts.get(id(read)), _answer(read)) for read in group} for group in clashing)
        return [
            read for group, own in zip(clashing, pairs, strict=True) if len(own) == len(dict(own)) for read in group
        ]

    column = max(inputs, key=lambda column: (len(told_apart(column)), sum(map(len, column.texts))), default=None)
    if not column or not (told := told_apart(column)):
        return
    claim = f"{len(told):,} rows share a prompt and differ in their answer. The field {column.path} tells them apart"
    if may_ask and len(told) >= _MANY_CLASHES * len(rows):
        shown, parts = list({_answer(read): read for read in reversed(told[:2])}.values())[::-1], told[0].row.parts
        leave_out = Hint("If it is not, name the prompt's column", "prompt_field", tuple(parts[-1:]) or (None,))
        template = FieldMapping(prompt=[column.path, *parts]).template if parts else None
        answers = [name for name, role in told[0].row.roles.items() if role == REFERENCE]
        columns = [*(_column(told, name) for name in parts[-1:]), column, *(_column(told, name) for name in answers)]
        raise _question(
            f"{claim}. Is it a part of the prompt?", shown, columns, Hint("Send it", "template", (template,), leave_out)
        )
    yield Note(f"{claim}, and is not sent.", _IN_A_TEMPLATE, "unused_column")


def _unused_texts(inputs: list[Column]) -> Iterator[Note]:
    """Find fields that are long, named like a part of a prompt, or point at the words that a class is asked for."""
    for column in {column.root: column for column in reversed(inputs) if _looks_like_input(column)}.values():
        claim = f"The field {column.path} holds a text that differs by row, and is not sent: {column.texts[0][:60]!r}."
        yield Note(claim, _IN_A_TEMPLATE, "unused_column")


def _looks_like_input(column: Column) -> bool:
    if column.share_in_prompt > 0.5:
        answers = {_answer(read) for read, _ in column.cells}
        return column.kind != "long" and 1 < len(answers) <= min(_FEW_CLASSES, len(column.cells) / 2)
    last_word = column.root.rpartition("_")[2].removesuffix("s")
    return column.kind == "long" or last_word in (*NAMES.turn_parts, "option", "choice")


def _question(text: str, rows: list[Understood], columns: list[Column], hint: Hint) -> RequestError:
    def cell(read: Understood, column: Column) -> str:
        return next((text for own, text in column.cells if own is read), "")

    lines = [
        f"  row {read.cases[0].id[:40]}: "
        + ", ".join(f"{column.path} = {cell(read, column)[:80]!r}" for column in columns)
        for read in rows[:2]
    ]
    return RequestError("\n".join([text, *lines]), hint=hint)


def _column(rows: list[Understood], name: str) -> Column:
    return Column(name, [(read, text_of(read.row.fields.get(name))) for read in rows])


def _answer(read: Understood) -> frozenset[str]:
    return frozenset(reference.strip().casefold() for reference in read.cases[0].references)
