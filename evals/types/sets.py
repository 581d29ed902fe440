"""Sets: each is a whole recipe, from the model to the decoding parameters. Also the way they are typed."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeInt, ValidationError

from handler_core.errors import RequestError
from handler_core.params import ALIASES, clean, is_parameter, means_to_sample
from handler_core.prompts.fields import fields_in
from handler_core.prompts.recipe import Mode
from handler_core.turns.messages import valid_text
from handler_core.wording import Hint

MODEL_KEYS = ("model", "endpoint", "dtype", "quantization")
THINKING_KEYS = ("reasoning_effort", "think")
RECIPE_KEYS = (
    *MODEL_KEYS,
    *THINKING_KEYS,
    "system",
    "template",
    "shots",
    "pick",
    "prefill",
    "mode",
    "replies",
    "constrain",
)
NO_LLM = "no_llm"  # the name of the floor: the set that answers from the training rows alone
CLASSES = "classes"  # in a template or a system prompt, it lists the file's classes
_MAX_SETS = 1000
_USUAL_NEAREST = 8
_THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}
_TEXT_VALUED = ("model", "endpoint", "system", "template", "prefill", "regex", "adapter", "replies")
_PROSE = ("system", "template", "prefill", "regex")
_LIST_VALUED = ("stop", "stop_strings", "choices", "avoid")
_STRING = r'"(?:[^"\\]|\\.)*"'

Text = Annotated[str, AfterValidator(lambda text: valid_text(text, ""))]


class EvalSet(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: Text
    parameters: dict[str, Any] = {}
    model: str | None = None
    endpoint: str | None = None  # empty asks for a local model, where the run's default is a server
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    quantization: Literal["none", "int8", "4bit"] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    think: bool | Literal["low", "medium", "high"] | None = None  # Ollama's word for it
    system: Text | None = None
    template: Text | None = None
    shots: NonNegativeInt | str | list[Any] | None = None  # a number of the data's own rows, FILE[:COUNT], or rows
    pick: Literal["first", "nearest"] | None = None  # the same examples for all rows, or each row's nearest
    prefill: Text | None = None
    mode: Mode | None = None
    replies: Text | None = None  # the field that holds its text, which is then not generated
    constrain: bool | None = None  # holds a reply to what the file allows

    @classmethod
    def of(cls, name: str, values: object) -> Self:
        """`values` holds parameters and any of `RECIPE_KEYS`."""
        try:
            if not isinstance(values, Mapping):
                raise RequestError("should be an object of names and values")
            parameters = clean({key: value for key, value in values.items() if key not in RECIPE_KEYS})
            if parameters.pop("n", 1) != 1:
                raise RequestError("use repeats for more samples", "n")
            recipe = {
                key: values[key] for key in RECIPE_KEYS if key in values and (key, values[key]) != ("mode", "auto")
            }
            try:
                made = cls(name=name, parameters=parameters, **recipe)
            except ValidationError as error:
                raise RequestError.from_validation(error) from None
            if made.template and not fields_in(made.template):
                raise RequestError("names no field, so every prompt would be the same. Write {column}.", "template")
            if made.pick == "nearest" and not (made.shots is None or isinstance(made.shots, int)):
                raise RequestError("takes its examples from `train`, so give shots as a number", "pick")
            if len(made.thinking) > 1:
                raise RequestError("is another word for reasoning_effort; keep one", "think")
            return made
        except RequestError as error:
            raise error.within(f"set {repr(name)[:80]}") from None

    @property
    def uses_model(self) -> bool:
        """Tell whether a language model writes its replies."""
        return not self.replies

    @property
    def nearest(self) -> int:
        """Count the nearest training rows that each prompt gets as its examples."""
        if self.pick != "nearest":
            return 0
        return self.shots if isinstance(self.shots, int) else _USUAL_NEAREST

    @property
    def thinking(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in THINKING_KEYS if getattr(self, key) is not None}

    def refuse_thinking(self) -> None:
        """Raise where a set that runs in this process has a key that only servers take."""
        if self.thinking:
            hint = Hint("A local model's template may take a switch", "common", (_THINKING_OFF,))
            raise RequestError(f"{next(iter(self.thinking))} is for a server", f"set {self.name!r}", hint)

    @property
    def values(self) -> dict[str, Any]:
        return self.parameters | {key: getattr(self, key) for key in RECIPE_KEYS if getattr(self, key) is not None}


def is_gguf(model: str | None) -> bool:
    return bool(model) and str(model).lower().endswith(".gguf")


def sent_fields(sets: Iterable[EvalSet]) -> list[str]:
    """Return the columns that these sets' templates send."""
    return sorted({name for eval_set in sets for name in fields_in(eval_set.template or "")} - {CLASSES})


def parse_set(text: str) -> tuple[str, dict[str, Any]]:
    """`NAME:k=v,k=v`. Without a name, the values are the name."""
    name, _, values = text.partition(":")
    key, equals, _ = (part.strip() for part in name.partition("="))
    if equals and (is_parameter(key) or key in RECIPE_KEYS or not values):
        name, values = "", text
    return name.strip() or values.strip() or "default", parse_values(values)


def by_name(named: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [name for name, uses in Counter(name for name, _ in named).items() if uses > 1]:
        raise RequestError(f"two sets are named {twice[0]!r}")
    return dict(named)


def parse_values(text: str) -> dict[str, Any]:
    """`k=v,k=v`. A comma ends a value only where another `k=` follows, so a system prompt may hold commas."""
    pairs: list[str] = []
    for part in _split(text.strip().removesuffix(",")):
        if re.match(r"\s*\w+\s*=", part):
            pairs.append(part)
        elif pairs:
            pairs[-1] += f",{part}"
        elif part.strip():
            raise RequestError(f"write parameters as name=value,name=value, not {repr(text)[:80]}")
    named = [(name.strip(), value) for name, _, value in (pair.partition("=") for pair in pairs)]
    return given_once([(name, _value(name, value)) for name, value in named])


def given_once(values: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [name for name, uses in Counter(name for name, _ in values).items() if uses > 1]:
        raise RequestError("is given twice; keep one", twice[0])
    return dict(values)


def format_values(values: Mapping[str, Any]) -> str:
    """Write a set's values as text that `parse_values` reads back."""
    return ", ".join(f"{name}={_written(value)}" for name, value in values.items())


def parse_axis(spec: str) -> tuple[str, list[Any]]:
    """`k=v1,v2`."""
    name, equals, values = (part.strip() for part in spec.partition("="))
    if not (name and equals and values):
        raise RequestError(f"write a grid as name=value,value, not {repr(spec)[:80]}")
    parts = _split(values)
    if name in _PROSE and not all(_are_two_texts(*pair) for pair in pairwise(parts)):
        one, several = (
            ",".join(json.dumps(text.strip(), ensure_ascii=False) for text in texts) for texts in ([values], parts)
        )
        raise RequestError(f"a comma may be part of the text. For one text, write {one}; for several, {several}", name)
    return name, [_value(name, value) for value in parts if value.strip()]


def _are_two_texts(before: str, after: str) -> bool:
    """Tell whether a comma parts two texts. One in prose follows a word, quote or bracket, or precedes a space."""
    ends_in_prose = before[-1:].isalnum() or (before.endswith((")", '"', "'")) and not _is_quoted(before))
    return (_is_quoted(before) and _is_quoted(after)) or not (ends_in_prose or after[:1].isspace())


def _is_quoted(text: str) -> bool:
    return bool(re.fullmatch(_STRING, text.strip()))


def parse_grid(axes: Sequence[str]) -> dict[str, list[Any]]:
    parsed = [parse_axis(axis) for axis in axes]
    if len({ALIASES.get(name, name) for name, _ in parsed}) < len(parsed):
        raise RequestError("the grid names a parameter twice")
    return dict(parsed)


def combine(sets: Mapping[str, Any], grid: Mapping[str, list[Any]], common: Mapping[str, Any]) -> list[EvalSet]:
    """The named sets, then one for each point of the grid, all on top of the `common` values."""
    if (count := count_sets(sets, grid)) > _MAX_SETS:
        raise RequestError(f"{count:,} sets are past the limit of {_MAX_SETS:,}")
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())] if grid else []
    named = [(name, _checked(name, {} if values is None else values)) for name, values in sets.items()]
    named += [(",".join(format_values({key: point[key]}) for key in point), point) for point in points]
    return [EvalSet.of(name, on_top_of(common, values)) for name, values in (by_name(named) or {"default": {}}).items()]


def count_sets(sets: Mapping[str, Any], grid: Mapping[str, list[Any]]) -> int:
    return len(sets) + (prod(map(len, grid.values())) if grid else 0)


def on_top_of(common: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Values that name a temperature or a filter are sampled with, whatever is common."""
    kept = {key: value for key, value in common.items() if key != "do_sample" or not means_to_sample(values)}
    return kept | dict(values)


def _checked(name: str, values: Any) -> dict[str, Any]:
    """`mode=auto` stays, since it overrides a common mode."""
    checked = EvalSet.of(name, values).values
    return checked | {"mode": "auto"} if values.get("mode") == "auto" else checked


def _split(text: str) -> list[str]:
    """Split at the commas outside JSON strings and pairs of brackets. An unclosed bracket is plain text."""
    pieces = re.findall(rf"{_STRING}|[^,\"\[\]{{}}]+|.", text, re.DOTALL)
    commas: list[int] = []
    opened: list[int] = []  # for each open bracket, how many commas came before it
    for at, piece in enumerate(pieces):
        if piece == ",":
            commas.append(at)
        elif piece in ("[", "{"):
            opened.append(len(commas))
        elif piece in ("]", "}") and opened:
            del commas[opened.pop() :]
    return ["".join(pieces[start + 1 : end]) for start, end in pairwise([-1, *commas, len(pieces)])]


def _value(name: str, written: str) -> Any:
    written = written.strip()
    try:
        value = json.loads(written)
    except (ValueError, RecursionError):
        if name == "choices" and "," in written:
            raise RequestError('write a list as JSON, such as ["yes", "no"]', name) from None
        return written if name in ("regex", "model", "shots") else written.replace("\\n", "\n")
    if name in _TEXT_VALUED:
        return value if isinstance(value, str) else written
    return written if name in _LIST_VALUED and not isinstance(value, str | list) else value


def _written(value: Any) -> str:
    bare = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.-]*", value) and value not in ("true", "false", "null")
    return value if bare else json.dumps(value, ensure_ascii=False)
