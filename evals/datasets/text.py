"""Text files, and the structured text formats other than tables."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml

from handler_core.errors import LimitError, RequestError
from handler_core.settings import Limits
from handler_core.wording import Hint

Rows = Iterator[tuple[int, Any]]  # each with its line; a row that cannot be read is its RequestError

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_MAX_ALIASED = 10_000_000  # characters and items that a YAML file's aliases may add


def display_name(path: Path) -> str:
    """A file's name need not be valid Unicode, but what is stored and shown must be."""
    return os.fsencode(path.name).decode(errors="replace")


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        return decoded(path.read_bytes(), display_name(path), encoding)
    except OSError as error:
        raise RequestError(f"Cannot read {display_name(path)}: {error.strerror}.") from None


def decoded(data: bytes, name: str, encoding: str | None) -> str:
    hint = Hint(
        "Save it as UTF-8, or name its encoding, which for Excel's CSV is mostly the first,",
        "encoding",
        ("cp1252", "utf-16"),
    )
    try:
        text = data.decode(encoding or "utf-8").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = len((data[: error.start] + b".").splitlines())
        raise RequestError(
            f"{name}, line {line}: the byte {data[error.start]:#04x} is not {encoding or 'UTF-8'}.", hint=hint
        ) from None
    except (LookupError, UnicodeError):
        raise RequestError("is none that Python knows", "encoding") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise RequestError(f"{name}, line {line}: it holds a NUL byte, which no text does.", hint=hint)
    return text


class TypedNumber(float):
    """A number in YAML that was typed otherwise than Python prints it, such as 3.10."""

    text: str


class _YamlLoader(yaml.SafeLoader):
    """A YAML loader that types values as JSON would, so `No`, `010` and `12:30` stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would keep only the last of two equal keys."""
        keys = Counter(key.value for key, _ in node.value if isinstance(key.value, str)) if node.id == "mapping" else {}
        if twice := [key for key, uses in keys.items() if uses > 1]:
            raise RequestError(f"line {node.start_mark.line + 1}: the key {twice[0][:40]!r} stands twice")
        return super().construct_mapping(node, deep)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if isinstance(value, float) and str(value) != node.value:
            value = TypedNumber(value)
            value.text = node.value
        return value


for _tag, _pattern in {
    "bool": "true|false|True|False",
    "null": "null|~|",
    "int": "-?(?:0|[1-9][0-9]{0,99})",
    "float": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _YamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def parse_yaml(text: str) -> Any:
    try:
        loader = _YamlLoader(text)
        node = loader.get_single_node()
        if node and _expanded_size(node, {}) > len(text) + _MAX_ALIASED:
            raise LimitError("its YAML aliases expand too far")
        return node and loader.construct_document(node)
    except (yaml.YAMLError, RecursionError) as error:
        raise RequestError(f"not valid YAML: {' '.join(str(error).split())[:300]}") from None


def _expanded_size(node: Any, known: dict[int, int]) -> int:
    if isinstance(node.value, str):
        return len(node.value)
    if id(node) not in known:
        children = [child for each in node.value for child in (each if isinstance(each, tuple) else [each])]
        known[id(node)] = len(children) + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def json_rows(text: str, limits: Limits) -> Rows:
    first, _, rest = text.strip().partition("\n")
    first = first.strip()
    is_open_object = first.startswith("{") and first.endswith(("{", "["))
    if is_open_object or (first.startswith("[") and not (first.endswith("]") and rest.lstrip().startswith("["))):
        sources = _values_across_lines(text)
    else:
        sources = ((line, row.strip().removesuffix(",")) for line, row in enumerate(text.split("\n"), 1))
    for line, source in sources:
        try:
            if source:
                yield line, limits.parse_json(source, "the row")
        except RequestError as error:
            yield line, RequestError(error.message)


def _values_across_lines(text: str) -> Iterator[tuple[int, str]]:
    """The items of one array, or indented objects one after another."""
    start = len(text) - len(text.lstrip())
    is_array = text[start] == "["
    end, line, counted = start + 1 if is_array else start, 1, 0
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        if is_array and text[start] == "]" and not text[start + 1 :].strip():
            return
        line, counted = line + text.count("\n", counted, start), start
        try:
            end = json.JSONDecoder().raw_decode(text, start)[1]
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or holds a huge number")
            raise RequestError(f"line {getattr(error, 'lineno', line)}: not valid JSON: {cause}") from None
        yield line, text[start:end]
    if is_array:
        raise RequestError(f"line {line}: the JSON array is never closed; the file may be cut short")
