"""From a new row to a case, which is made as the run's own were."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from evals.datasets import ReadOptions, list_columns, read_rows
from evals.datasets.cells import is_filled
from evals.datasets.formats import Reading, understand
from evals.datasets.layouts import Layout, layout_of
from evals.datasets.paths import has, value_at
from evals.datasets.roles import OPTIONS, PROMPT, PROMPT_AND_REFERENCE, SYSTEM
from evals.runs.stored import StoredRun
from evals.runs.tasks import check_template
from evals.scorers.types import quoted
from evals.types.cases import Case
from evals.types.mapping import FieldMapping
from evals.types.notes import Note
from evals.types.records import RunSet
from evals.types.sets import sent_fields
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.profiles import Profile
from handler_core.prompts.fields import as_text, field_name, fields_in
from handler_core.prompts.recipe import Recipe
from handler_core.settings import Limits
from handler_core.wording import Hint, list_names

_SENT = (PROMPT, PROMPT_AND_REFERENCE, SYSTEM, OPTIONS, "parameters", "prefill", "tools", "earlier turns")


class Inputs:
    """Reads only the columns that the run had, so that no other is taken for a parameter or a part of the prompt."""

    def __init__(self, run: StoredRun, sets: Sequence[RunSet], spec: Spec, limits: Limits) -> None:
        """`spec` has the options of reading the new file."""
        cases, self._sets, self._prompt_field = run.all_cases, sets, spec.prompt_field
        self._marker, self._templated = run.manifest.mapping.answer_after, sent_fields(sets)
        self._known = {field_name(name) for case in cases for name in case.columns}
        self._seeds = {self._identity(case): case.seed_name or case.id for case in reversed(cases)}
        self._mode = {"mode": "raw"} if all(case.messages is None for case in cases) else {}
        self._inside: list[tuple[str, ...]] | None = None
        self._seen: set[str] = set()

        # As a layout's, a mapping may name fields that a row lacks, such as the reference.
        mapping = run.manifest.mapping.model_copy(update={"has_reference": False, "answer_after": "", "id": ""})
        templates = tuple(dict.fromkeys(eval_set.template or None for eval_set in sets))
        options = ReadOptions(templates=templates, profile=Profile.model_validate(sets[0].origin.profile))
        self._reading = Reading(options, limits, Layout(mapping=mapping), list_columns([cases[0].columns]))
        sent = _sent_columns(cases, sets, self._reading)
        self._constants = _constants(cases, sent)
        self._varying = [path for path in sent if path not in self._constants]
        if spec.prompt_field:
            self._take_prompt_field(cases)
        self.read_options = ReadOptions(
            FieldMapping(
                prompt=spec.prompt_field or mapping.prompt, rows=mapping.rows, columns=spec.stated_mapping.columns
            ),
            split=spec.split,
            templates=(None,) if spec.prompt_field else templates,
            encoding=spec.encoding,
        )

    def picked(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the part of a row that the run could use, and remember which of the sent columns it has."""
        if self._inside is None:
            self._inside = layout_of([fields], self.read_options.mapping).inside
        for keys in self._inside:
            fields = fields | (inner if isinstance(inner := value_at(fields, ".".join(keys)), dict) else {})
        self._seen.update(path for path in (*self._sources, *self._constants) if has(fields, path))
        known = self._known - {*map(field_name, self._varying)} if self._prompt_field else self._known
        own = {name: value for name, value in fields.items() if field_name(name) in known or not self._known}
        return own | {self._varying[0]: value_at(fields, self._prompt_field)} if self._prompt_field else own

    def check_columns(self, name: str, columns: list[str]) -> list[Note]:
        """Raise where no row had a column that the run sent, unless all the run's rows had one value in it."""
        written = dict.fromkeys(columns)
        if missing := [path for path in self._sources if path not in self._seen and not has(written, path)]:
            hint = Hint("If it has another name, give that", "prompt_field") if len(self._varying) == 1 else None
            raise RequestError(f"{name} has no column {list_names(missing)}. It has {list_names(written)}.", hint=hint)
        if twice := [path for path in self._sources if [*map(field_name, columns)].count(field_name(path)) > 1]:
            raise RequestError(f"{name} has two columns named {twice[0]}. Rename the one that is not to be sent.")
        self._constants = {path: value for path, value in self._constants.items() if path not in self._seen}
        return [
            Note(f"{name} has no column {path}, so each row gets the run's: {quoted(as_text(value))}.")
            for path, value in self._constants.items()
        ]

    def case_of(self, fields: dict[str, Any], number: int) -> Case:
        """Make the case of a row that was `picked`, or raise the reason why it has none."""
        ((_, row),) = read_rows([fields], self._reading.options, self._reading.limits, [])
        if isinstance(row, RequestError):
            raise row
        if self._varying and not any(is_filled(value_at(row, path)) for path in self._varying):
            raise RequestError("is empty", list_names(self._sources))
        cases = understand(self._mode | row | self._constants, str(number), self._reading).cases
        if len(cases) != 1:
            raise RequestError(f"the row holds {len(cases)} prompts, and has room for one answer")
        case = _up_to(self._marker, cases[0]) if self._marker else cases[0]
        identity = self._identity(case)  # so that equal rows get one seed, wherever they stand
        case = case.model_copy(update={"id": str(number), "seed_name": self._seeds.get(identity, identity)})
        for eval_set in self._sets:
            check_template(eval_set, [case])
        return case

    def _identity(self, case: Case) -> str:
        """Name a row by what is sent of it, since the new file may lack the run's other columns."""
        return case.under(Recipe(template=self._sets[0].template)).identity()

    @property
    def _sources(self) -> list[str]:
        """Return the columns that the new file must have."""
        return [self._prompt_field] if self._prompt_field else self._varying

    def _take_prompt_field(self, cases: list[Case]) -> None:
        """Let another column stand for the run's. Where that held conversations, its text is the user's turn."""
        if len(self._varying) > 1:
            raise RequestError(
                f"stands for one column, and the run sent {list_names(self._varying)}. Give your columns those names.",
                "prompt_field",
            )
        if self._reading.mapping.prompt or self._templated:
            return
        mapping = self._reading.mapping.model_copy(update={"prompt": ["prompt"]})
        self._reading, self._varying = replace(self._reading, layout=Layout(mapping=mapping)), ["prompt"]
        if len(systems := {*map(_system_of, cases)}) > 1:
            raise RequestError("gives only the user's turn, and the run's system prompts differ", "prompt_field")
        if system := systems.pop():
            self._constants["system"] = system
            self._known.add("system")


def _sent_columns(cases: list[Case], sets: Sequence[RunSet], reading: Reading) -> list[str]:
    """List the columns that went into the run's requests, as its file spelled them."""
    parts = reading.mapping.prompt if None in reading.options.templates else []
    paths = [name for part in parts for name in fields_in(part) or [part]]
    paths += [*sent_fields(sets), *(eval_set.replies for eval_set in sets if eval_set.replies)]
    spelled = {field_name(name): name for name in (*reading.mapping.paths, *cases[0].columns)}
    with suppress(RequestError):  # a row that was added in the app has no columns
        roles = understand(cases[0].columns, "", reading).row.roles
        sent = (spelled.get(name, name) for name, role in roles.items() if role in _SENT)
        paths += [path for path in sent if all(has(case.columns, path) for case in cases if case.columns)]
    return [*dict.fromkeys(spelled.get(field_name(path), path) for path in paths)]


def _constants(cases: list[Case], columns: list[str]) -> dict[str, Any]:
    """Find the columns that have one value in the whole run, such as a system prompt, beside others that vary."""
    first = {name: value for name in columns if (value := cases[0].column(name)) is not None}
    constants = {name: value for name, value in first.items() if all(case.column(name) == value for case in cases)}
    return constants if len(constants) < len(columns) else {}


def _system_of(case: Case) -> str:
    return next((turn["content"] for turn in case.input.chat.messages if turn["role"] == "system"), "")


def _up_to(marker: str, case: Case) -> Case:
    """End a text at the marker after which the run's texts had their answers."""
    before, found, _ = case.question.rpartition(marker)
    prompt = (before if found else case.question) + marker
    return case.model_copy(update={"messages": None, "prompt": prompt, "system": _system_of(case)})
