"""A promptfoo config as a whole eval: its tests are the rows, and its prompts the sets."""

import json
import re
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from evals.datasets.cells import is_list_of_texts
from evals.datasets.options import ReadOptions
from evals.datasets.sources import YAML_GROWTH, read_rows
from evals.datasets.text import parse_yaml, read_text
from evals.types.mapping import FieldMapping
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text, fields_in
from handler_core.settings import Limits
from handler_core.wording import list_names

_FILE = "file://"
_VARIABLE = re.compile(r"\{\{\s*(\w+(?:\.\w+)*)\s*\}\}")
_MAX_COMBINATIONS = 1000  # of one test's lists
_READ = ("description", "prompts", "tests", "defaultTest", "providers")


@dataclass
class PromptfooConfig:
    rows: list[Any] = field(default_factory=list)
    sets: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


def is_config(value: object) -> bool:
    return isinstance(value, dict) and "tests" in value and bool(value.keys() & {"prompts", "defaultTest"})


def read_config(path: Path, limits: Limits, encoding: str | None, *, may_read_files: bool) -> PromptfooConfig | None:
    """Read a promptfoo config, or return None if the file is something else."""
    if path.suffix.lower() not in (".yaml", ".yml", ".json") or not path.is_file():
        return None
    notes: list[Note] = []
    text = read_text(path, encoding)
    if "tests" not in text or not ("prompts" in text or "defaultTest" in text):  # spares parsing most files twice
        return None
    limits.enforce("max_unpacked_bytes", YAML_GROWTH * len(text), "the file, once it is read")
    try:
        document = limits.parse_json(text, path.name) if path.suffix.lower() == ".json" else parse_yaml(text)
    except RequestError:  # the reader of rows says why
        return None
    if not is_config(document):
        return None
    try:
        return _Reader(path.parent if may_read_files else None, limits).read(document, notes)
    except (TypeError, AttributeError, KeyError):
        raise RequestError("is a promptfoo config whose prompts or tests have an unknown shape", path.name) from None


@dataclass
class _Reader:
    folder: Path | None  # None where no other file may be read
    limits: Limits

    def read(self, document: dict[str, Any], notes: list[Note]) -> PromptfooConfig:
        if "scenarios" in document:
            raise RequestError("are not supported; write them as tests", "scenarios")
        config, size = PromptfooConfig(notes=notes), 0
        for number, (label, prompt) in enumerate(self._prompts(document.get("prompts") or []), 1):
            config.sets[label if label and label not in config.sets else f"prompt {number}"] = _recipe(prompt)
        for test in self._tests(document["tests"]):
            for row in self._rows(test, document.get("defaultTest") or {}):
                size += len(str(row))
                self.limits.enforce("max_unpacked_bytes", size, "the tests")
                config.rows.append(row)
        if document.get("providers"):
            config.notes.append(Note("The config's providers are not used: the model that is named here answers."))
        if others := [key for key in document if key not in _READ]:
            config.notes.append(Note(f"Not used of the config: {list_names(others)}."))
        return config

    def _file(self, reference: str) -> Path:
        if self.folder is None:
            raise RequestError(f"An upload cannot name another file, {reference[:60]!r}. Write its text into it.")
        if (path := self.folder / reference.removeprefix(_FILE)).suffix.partition(":")[0] in (".py", ".js", ".ts"):
            raise RequestError(f"{reference[:60]} is code, which a config cannot run. Write out what it makes.")
        return path

    def _prompts(self, prompts: Any) -> list[tuple[str, str]]:
        """Return the prompts with their labels. A text file may hold several, between lines of dashes."""
        if isinstance(prompts, dict):
            prompts = [{"raw": source, "label": label} for source, label in prompts.items()]
        found = []
        for entry in prompts if isinstance(prompts, list) else [prompts]:
            source = entry.get("raw") or entry["id"] if isinstance(entry, dict) else entry
            texts = [as_text(source)]
            if texts[0].startswith(_FILE) or texts[0].endswith((".txt", ".json", ".md")):
                text = read_text(file := self._file(source))
                texts = [as_text(parse_yaml(text))] if file.suffix in (".yaml", ".yml") else text.split("\n---\n")
                texts = [text.strip() for text in texts]
            found += [(entry.get("label", "") if isinstance(entry, dict) else "", text) for text in texts]
        return found

    def _tests(self, tests: Any) -> list[dict[str, Any]]:
        found = []
        for entry in tests if isinstance(tests, list) else [tests]:
            if not isinstance(entry, str):
                found.append(entry)
                continue
            file = self._file(entry)
            header = read_text(file).partition("\n")[0].split(",") if file.suffix == ".csv" else []
            options = ReadOptions(mapping=FieldMapping(prompt=[name.strip(' "') for name in header[:1]]))
            for line, row in read_rows(file, options, self.limits, []):
                if isinstance(row, RequestError):
                    raise row.within(f"{file.name}, line {line}")
                found.append(row if "vars" in row or "assert" in row else {"vars": row})
        return found

    def _rows(self, test: dict[str, Any], default: dict[str, Any]) -> list[dict[str, Any]]:
        """Turn a test into rows. As in promptfoo, a list of texts makes one row for each."""
        merged = default | test
        options = (default.get("options") or {}) | (test.get("options") or {})
        if changing := sorted({*options.keys() - {"provider"}, *merged.keys() & {"prompts", "provider"}}):
            raise RequestError("is not supported in a test, and would change its result", changing[0])
        variables = {
            name: read_text(self._file(value)) if isinstance(value, str) and value.startswith(_FILE) else value
            for name, value in ((default.get("vars") or {}) | (test.get("vars") or {})).items()
        }
        choices = [value if value and is_list_of_texts(value) else [value] for value in variables.values()]
        if prod(map(len, choices)) > _MAX_COMBINATIONS:
            raise RequestError(f"a test's lists make more than {_MAX_COMBINATIONS:,} combinations", "vars")
        row = {name: value for name, value in merged.items() if name != "options"}
        row["assert"] = [*(default.get("assert") or ()), *(test.get("assert") or ())]
        return [row | {"vars": dict(zip(variables, values, strict=True))} for values in product(*choices)]


def _recipe(prompt: str) -> dict[str, str]:
    """A prompt is text, or JSON with a system message and a user's."""
    try:
        parts = [(message["role"], message["content"]) for message in json.loads(prompt)]
    except (ValueError, TypeError, KeyError):
        parts = [("user", prompt)]
    by_role = dict(parts)
    if [role for role, _ in parts] not in (["user"], ["system", "user"]) or "{{" in by_role.get("system", ""):
        raise RequestError("a chat can hold one fixed system message and one message of the user", "prompts")
    text = _VARIABLE.sub(" ", by_role["user"])
    if "{{" in text or "{%" in text or fields_in(text):
        raise RequestError(f"only {{{{name}}}} can stand in a prompt, and {prompt[:60]!r} has other braces", "prompts")
    recipe = {"template": _VARIABLE.sub(r"{\1}", by_role["user"])}
    return recipe | ({"system": by_role["system"]} if "system" in by_role else {})
