"""The decoding parameters. The panel, the APIs, eval sets and the reference page all derive from `Params`."""

import difflib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from handler_core.errors import RequestError

BASE = "base"  # the `adapter` value that asks for the bare model
MAX_SEED = 2**64 - 1
FILTERS = ("top_k", "top_p", "min_p", "typical_p")
CONSTRAINTS = ("regex", "json_schema", "choices")
ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_sequence": "stop_strings",
    "adapter_id": "adapter",
    "top_n_tokens": "logprobs",
}

TokenId = Annotated[int, Field(ge=0)]
TokenIds = Annotated[tuple[TokenId, ...], Field(min_length=1)]
Bias = Annotated[float, Field(ge=-100, le=100)]


def _param(default: Any, group: str, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **bounds)


class Params(BaseModel):
    """How one request is decoded. Every default is neutral: it leaves the model's distribution alone."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = _param(256, "basic", "The reply is cut off after this many tokens.", ge=1)
    temperature: float = _param(1.0, "basic", "0 is greedy; higher is more varied.", ge=0, le=100)
    top_p: float = _param(1.0, "basic", "Keep the likeliest tokens that add up to this; 1 is off.", ge=0, le=1)
    top_k: int = _param(0, "basic", "Keep this many likeliest tokens; 0 is off.", ge=0)
    seed: int | None = _param(None, "basic", "Fixes the random draws; unset picks one.", ge=0, le=MAX_SEED)

    min_p: float = _param(0.0, "sampling", "Drop tokens under this share of the top one; 0 is off.", ge=0, le=1)
    typical_p: float = _param(1.0, "sampling", "Keep this mass of the most typical tokens; 1 is off.", gt=0, le=1)
    repetition_penalty: float = _param(
        1.0, "sampling", "Above 1 discourages tokens of the prompt and reply.", ge=0.01, le=100
    )
    presence_penalty: float = _param(0.0, "sampling", "Subtracted from tokens already in the reply.", ge=-2, le=2)
    frequency_penalty: float = _param(0.0, "sampling", "Subtracted for each earlier use in the reply.", ge=-2, le=2)
    no_repeat_ngram_size: int = _param(0, "sampling", "Never repeat a run of this many tokens; 0 is off.", ge=0, le=64)
    logit_bias: dict[TokenId, Bias] = _param(
        {}, "sampling", "Token id to a number from -100 to 100 added to its logit."
    )
    suppress_tokens: tuple[TokenId, ...] = _param((), "sampling", "Token ids that are never chosen.")

    stop: tuple[str, ...] = _param((), "stopping", "End at any of these texts, and cut it off.")
    stop_strings: tuple[str, ...] = _param((), "stopping", "End at any of these texts, and keep it.")
    eos_token_id: tuple[TokenId, ...] = _param((), "stopping", "Token ids that end the reply, beside the model's own.")
    max_length: int | None = _param(None, "stopping", "Caps the tokens of the prompt and reply together.", ge=2)
    min_new_tokens: int = _param(0, "stopping", "No end token is chosen before this many tokens.", ge=0)
    ignore_eos: bool = _param(False, "stopping", "Go on past end tokens.")

    regex: str | None = _param(None, "constraints", "The whole reply matches this regular expression.")
    json_schema: dict[str, Any] | None = _param(None, "constraints", "The reply is JSON that fits this schema.")
    choices: tuple[str, ...] = _param((), "constraints", "The reply is one of these texts.")
    constraint_prefix: str | None = _param(
        None, "constraints", "The end of the prompt, if it is the reply so far: the constraint goes on from there."
    )
    avoid: tuple[str, ...] = _param((), "constraints", "The reply is none of these texts, outer white space aside.")

    adapter: str | None = _param(None, "adapter", f"A loaded adapter's name, or `{BASE}` for the bare model.")
    adapter_scale: float = _param(1.0, "adapter", "Multiplies the adapter's low-rank update.", ge=-10, le=10)

    chat_template_kwargs: dict[str, Any] = _param(
        {}, "template", 'Variables for the chat template, such as {"enable_thinking": false}.'
    )

    n: int = _param(1, "output", "Samples from one prefill; sample i uses seed + i.", ge=1)
    logprobs: int | None = _param(None, "output", "Report logprobs, with this many alternatives a token.", ge=0, le=20)
    skip_special_tokens: bool = _param(True, "output", "Leave special tokens out of the text.")
    token_healing: bool = _param(False, "output", "Let the model finish the token that the prompt ends in.")
    truncate: int | None = _param(None, "output", "Keep only this many tokens from the prompt's end.", ge=1)

    # The engine lacks these. A request that sets one runs through transformers' `generate`.
    num_beams: int = _param(1, "generate", "Beam search with this many beams; 1 is off.", ge=1)
    length_penalty: float = _param(1.0, "generate", "Above 0 favours longer beams.", ge=-10, le=10)
    early_stopping: bool | Literal["never"] = _param(False, "generate", "End once enough beams have finished.")
    epsilon_cutoff: float = _param(0.0, "generate", "Drop tokens under this probability; 0 is off.", ge=0, lt=1)
    eta_cutoff: float = _param(0.0, "generate", "Like epsilon_cutoff, eased by entropy; 0 is off.", ge=0, lt=1)
    top_h: float | None = _param(None, "generate", "Keep tokens up to this share of the entropy.", gt=0, le=1)
    encoder_repetition_penalty: float = _param(1.0, "generate", "Above 1 favours the prompt's tokens.", gt=0, le=100)
    encoder_no_repeat_ngram_size: int = _param(0, "generate", "Never copy so long a run from the prompt.", ge=0, le=64)
    bad_words_ids: tuple[TokenIds, ...] = _param((), "generate", "Runs of token ids that are never written.")
    sequence_bias: tuple[tuple[TokenIds, Bias], ...] = _param((), "generate", "Pairs of a run of token ids and a bias.")
    begin_suppress_tokens: tuple[TokenId, ...] = _param((), "generate", "Token ids that never start the reply.")
    forced_eos_token_id: TokenId | None = _param(None, "generate", "The token id written last at the length limit.")
    exponential_decay_length_penalty: tuple[int, float] | None = _param(
        None, "generate", "A start and a factor: from there on, ending grows likelier."
    )
    renormalize_logits: bool = _param(False, "generate", "Normalise the scores again after the filters.")

    @field_validator("*", mode="before")
    @classmethod
    def _as_clients_send_it(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if isinstance(value, bool) and cls.model_fields[name].annotation in (int, float, int | None):
            raise ValueError("should be a number, not true or false")
        if name in ("stop", "stop_strings", "choices", "avoid", "eos_token_id") and isinstance(value, str | int):
            return (value,)
        if name in ("json_schema", "chat_template_kwargs") and isinstance(value, str):
            try:
                return json.loads(value)
            except RecursionError:
                raise ValueError("is nested too deeply") from None
        if name == "seed" and value in (-1, "-1"):  # llama.cpp's way to ask for a random one
            return None
        return 0 if name == "top_k" and value in (-1, "-1") else value

    @field_validator("stop", "stop_strings")
    @classmethod
    def _without_empty(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, texts))

    @field_validator(
        "stop", "stop_strings", *CONSTRAINTS, "constraint_prefix", "avoid", "adapter", "chat_template_kwargs"
    )
    @classmethod
    def _storable(cls, value: Any) -> Any:
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError):
            raise ValueError("should hold only valid Unicode and finite numbers") from None
        return value

    @property
    def greedy(self) -> bool:
        # Dividing by anything smaller overflows, and would choose the same token anyway.
        return self.temperature < 1e-5

    @property
    def is_constrained(self) -> bool:
        return bool(constraints_in(vars(self)))

    def changed(self) -> dict[str, Any]:
        """The fields that differ from neutral, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def generate_options(self) -> dict[str, Any]:
        """The changed fields that only transformers' `generate` can honour."""
        return {name: value for name, value in self.changed().items() if group_of(name) == "generate"}


class _Layer(Params):
    """One source of parameters. transformers' `do_sample` lives only here: `resolve` folds it into temperature."""

    do_sample: bool = True


def group_of(name: str) -> str:
    return str(Params.model_fields[name].json_schema_extra["group"])  # type: ignore[index]


def valid_range(name: str) -> str:
    """Describe a parameter's range in words, or return nothing if it is no number."""
    rules = Params.model_fields[name].metadata
    bounds = {kind: getattr(rule, kind) for rule in rules for kind in ("ge", "gt", "le", "lt") if hasattr(rule, kind)}
    words = {"ge": "from", "gt": "above", "le": "to", "lt": "and below"}
    text = " ".join(f"{words[kind]} {bound}" for kind, bound in bounds.items()).replace(str(MAX_SEED), "2^64 - 1")
    text = text.removeprefix("from ")
    return f"{text} or more" if len(bounds) == 1 else text


def is_parameter(name: object) -> bool:
    return name in _Layer.model_fields or name in ALIASES


def clean(raw: object) -> dict[str, Any]:
    """Validate what one source says: our names, JSON values, and only the fields that it sets."""
    if raw is None:
        return {}
    if not isinstance(raw, Mapping):
        raise RequestError("should be an object of names and values", "parameters")
    for name in raw:
        if not is_parameter(name):
            shown = str(name)[:60]
            close = difflib.get_close_matches(shown, Params.model_fields, n=1)
            raise RequestError("unknown parameter" + (f"; did you mean {close[0]}?" if close else ""), shown)
    named = {ALIASES.get(name, name): value for name, value in raw.items() if value is not None}
    try:
        return _Layer.model_validate(named).model_dump(mode="json", exclude_unset=True, exclude_none=True)
    except ValidationError as error:
        raise RequestError.from_validation(error) from None


def constraints_in(parameters: Mapping[str, Any]) -> list[str]:
    """An empty schema is one: it asks for any JSON."""
    return [name for name in CONSTRAINTS if parameters.get(name) not in (None, (), [])]


def means_to_sample(layer: Mapping[str, Any]) -> bool:
    return bool(layer.keys() & {"temperature", *FILTERS})


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Cleaned layers as one, the weakest first.

    A layer that names a temperature or a filter means to sample, unless it says `do_sample: false` itself.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        if means_to_sample(layer):
            merged["do_sample"] = True
        merged.update(layer)
    return merged


def resolve(*layers: Mapping[str, Any]) -> Params:
    merged = merge(*layers)
    if not merged.pop("do_sample", True):
        merged["temperature"] = 0.0
    return Params.model_validate(merged)
