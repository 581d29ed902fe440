"""The data of a new run: a file, a built-in set or an earlier run's prompts, and how it is read."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr
from gradio.utils import get_upload_folder
from pydantic import ValidationError

from evals.datasets import BUILT_IN_SETS, ReadOptions, column_names
from evals.runs.stored import StoredRun
from evals.types import NO_REFERENCE, OPTIONS, READING, AnswerAs, Case, FieldMapping, Options
from handler_core.errors import HandlerError, RequestError
from handler_core.settings import Settings
from playground.eval.run_store import Visitor
from playground.eval.wording import LABELS
from playground.widgets import Values, on, packed, stored, unpacked

_FOUND = ("automatic", "")
_COLUMNS = ("prompt_field", "reference_field", "id_field")
_SHAPING = ("prompt_field", "rows", "columns", "split", "encoding")  # these decide which columns are found
_MAX_CHOICES = 200


class DataPicker:
    def __init__(self, visitor: Visitor, settings: Settings) -> None:
        self._visitor, self._limits = visitor, settings.for_uploads()
        self.source = stored({})  # one of upload, built_in and run, to its name
        self.added = stored([])  # exchanges from the other tabs
        file = gr.File(label="Your prompts: JSONL, CSV, xlsx and more", height=96, elem_id="upload")
        with gr.Row(elem_classes="transfer"):
            built_in = {name: gr.Button(f"Use the {name} set", size="sm") for name in BUILT_IN_SETS}
            clear = gr.Button("Clear the prompts", size="sm")
        self.options: dict[str, Any] = {}
        with gr.Row(variant="compact"):
            for name in _COLUMNS[:2]:
                self._add_column(name)
        with gr.Accordion("More about reading the file", open=False):
            with gr.Row(variant="compact"):
                self._add_column("id_field")
                answers = [_FOUND, *get_args(AnswerAs)]
                self.options["answer_as"] = gr.Dropdown(answers, label=LABELS["answer_as"], min_width=200)
            others = [name for name, option in OPTIONS.items() if option.group == READING and option.label]
            with gr.Row(variant="compact"):
                for name in (name for name in others if name not in self.options):
                    kind = gr.Checkbox if Options.model_fields[name].annotation is bool else gr.Textbox
                    self.options[name] = kind(label=LABELS[name], info=OPTIONS[name].help, min_width=200)
        self.replaced = [file.upload, clear.click, *(button.click for button in built_in.values())]
        self.fields = {"source": self.source, "added": self.added} | self.options

        def uploaded(values: Values) -> Values:
            inside = Path(values[file]).resolve().relative_to(Path(get_upload_folder()).resolve())
            return self.reset({"upload": inside.as_posix()}) | {file: None}

        on(file.upload, uploaded, [file], [self.source, file, *self.options.values()])
        for name, button in built_in.items():
            on(
                button.click,
                partial(self.reset, {"built_in": name}),
                [self.source],
                [self.source, *self.options.values()],
            )
        on(clear.click, lambda values: self.reset({}) | self.with_added([]), [self.source], self.fields.values())

    def offer_columns_after(self, restored: Any) -> None:
        shaping = [self.source, *(self.options[name] for name in _SHAPING)]
        changes, lists = [restored, *(field.change for field in shaping)], [self.options[name] for name in _COLUMNS]
        on(changes, self._offer_columns, [self._visitor.key, *shaping], lists, trigger_mode="always_last")

    def _add_column(self, name: str) -> None:
        """A path into a nested field can be typed."""
        self.options[name] = gr.Dropdown([_FOUND], value="", label=LABELS[name], allow_custom_value=True, min_width=140)

    def _offer_columns(self, values: Values) -> Values:
        prompt, rows, columns, split, encoding = ((values[self.options[name]] or "").strip() for name in _SHAPING)
        try:
            mapping = FieldMapping.model_validate({"prompt": prompt or [], "rows": rows, "columns": columns or []})
            file = self.file(values)
            options = ReadOptions(mapping, split=split or None, encoding=encoding or None)
            names = column_names(file, options, self._limits) if file else []
        except (HandlerError, ValidationError):  # the preview shows it
            names = []
        choices = {name: [_FOUND, *names[:_MAX_CHOICES]] for name in _COLUMNS}
        choices["reference_field"].append(NO_REFERENCE)
        return {self.options[name]: gr.update(choices=offered) for name, offered in choices.items()}

    def reset(self, source: dict[str, str], values: Values | None = None) -> Values:
        return {self.source: packed(source)} | {control: control.value for control in self.options.values()}

    def earlier_run(self, values: Values) -> StoredRun | None:
        name = unpacked(values[self.source], {}).get("run")
        return self._visitor.store(values).run(name) if name else None

    def file(self, values: Values) -> Path | None:
        if run := self.earlier_run(values):
            return run.all_cases_file
        match unpacked(values[self.source], {}):
            case {"built_in": str(name)} if name in BUILT_IN_SETS:
                return BUILT_IN_SETS[name]
            case {"upload": str(name)}:
                uploads = Path(get_upload_folder()).resolve()
                if (
                    "\0" in name
                    or not (file := (uploads / name).resolve()).is_relative_to(uploads)
                    or not file.is_file()
                ):
                    raise RequestError("The uploaded file has expired. Upload it again.")
                return file
        return None

    def with_added(self, cases: list[Case]) -> Values:
        return {self.added: packed([case.model_dump(exclude_defaults=True) for case in cases])}

    def after_rename(self, name: str, renamed: str, values: Values) -> Values:
        is_source = unpacked(values[self.source], {}) == {"run": name}
        return {self.source: packed({"run": renamed})} if is_source else {}

    def added_cases(self, values: Values) -> list[Case]:
        try:
            return [*map(Case.model_validate, unpacked(values[self.added], []))]
        except ValidationError:
            raise RequestError("The added exchanges cannot be read. Press “Clear the prompts”.") from None
