"""What the owner decides. Each field is also the environment variable `HANDLER_<NAME>`."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from handler_core.errors import LimitError, LoadError, RequestError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


LOOPBACK = ("127.0.0.1", "localhost", "::1")


def on_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def on_zero_gpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def variable_of(name: str) -> str:
    return "HF_MODEL_ID" if name == "model" else f"HANDLER_{name.upper()}"


def _setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


class Limits(BaseSettings):
    """How much one caller may ask for."""

    model_config = SettingsConfigDict(env_prefix="HANDLER_", env_ignore_empty=True, frozen=True, extra="forbid")

    max_body_bytes: int = _setting(4_000_000, "Bytes in the body of a request.", ge=1)
    max_upload_bytes: int = _setting(20_000_000, "Bytes in an uploaded file.", ge=1)
    max_unpacked_bytes: int = _setting(
        500_000_000, "Bytes that a gzip, Parquet or xlsx file unpacks to. An upload's limit holds for that too.", ge=1
    )
    max_json_depth: int = _setting(64, "Levels of nesting in a request or a row of a prompt file.", ge=1)
    max_messages: int = _setting(1000, "Messages in a conversation.", ge=1)
    max_prompt_chars: int = _setting(
        500_000, "Characters in the prompts of a request, checked before tokenizing.", ge=1
    )
    max_prompt_tokens: int = _setting(131_072, "Tokens in a prompt; the model's context may allow fewer.", ge=1)
    max_scored_tokens: int = _setting(2048, "Tokens in a prompt whose own logprobs are asked for.", ge=1)
    max_new_tokens: int = _setting(16_384, "New tokens asked for in one reply.", ge=1)
    max_n: int = _setting(64, "Samples of one prompt.", ge=1)
    max_beams: int = _setting(16, "Beams in a beam search.", ge=1)
    max_stop_strings: int = _setting(64, "Stop strings in a request.", ge=1)
    max_stop_chars: int = _setting(1000, "Characters in one stop string.", ge=1)
    max_list_items: int = _setting(2000, "Entries in any other list parameter, such as `avoid`.", ge=1)
    max_grammar_chars: int = _setting(
        100_000, "Characters in a regex, a schema, `choices`, `avoid` or `bad_words_ids`.", ge=1
    )
    max_batch_items: int = _setting(256, "Replies asked for by one request: its inputs times `n`.", ge=1)
    max_queue: int = _setting(1024, "Replies waiting or running; past it, a request gets 429.", ge=1)
    max_caller_queue: int = _setting(256, "Of those, replies for one address, on a public app.", ge=1)
    max_web_outputs: int = _setting(20_000, "Outputs in an eval started from the web.", ge=1)
    max_web_chars: int = _setting(100_000_000, "Characters in all prompts of such an eval, with its judge's.", ge=1)
    max_web_evals: int = _setting(4, "Evals from the web that run at one time. In public, an address gets half.", ge=1)
    max_visitor_bytes: int = _setting(200_000_000, "Bytes of runs that one visitor of a public app keeps.", ge=1)
    max_public_bytes: int = _setting(10_000_000_000, "Bytes of all visitors' runs, and again of all uploads.", ge=1)
    max_visitor_hours: float = _setting(24, "Hours that a visitor's run is kept after its last change.", gt=0)

    def enforce(self, limit: str, amount: float, field: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(f"{amount:,} is past the limit of {allowed:,} ({variable_of(limit)})", field)

    def for_uploads(self) -> Self:
        """An upload may not unpack to more than could have been uploaded."""
        return self.model_copy(update={"max_unpacked_bytes": min(self.max_unpacked_bytes, self.max_upload_bytes)})

    def parse_json(self, text: str | bytes, field: str) -> Any:
        """Strict JSON: Python's own reader also takes NaN, which nothing could write back."""
        try:
            value = json.loads(text, parse_constant=_finite, parse_float=_finite)
        except RecursionError:
            raise LimitError(
                f"is nested past the limit of {self.max_json_depth} ({variable_of('max_json_depth')})", field
            ) from None
        except json.JSONDecodeError as error:
            raise RequestError(
                f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}", field
            ) from error
        except ValueError as error:
            raise RequestError(f"is not valid JSON: {str(error)[:120]}", field) from error
        self.enforce_depth(value, field)
        return value

    def enforce_depth(self, value: object, field: str) -> None:
        """Level by level, so that no input can overflow the stack."""
        level, depth = [value], 0
        while level := [item for item in level if isinstance(item, dict | list | tuple)]:
            depth += 1
            self.enforce("max_json_depth", depth, f"nesting of {field}")
            level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]


class Settings(Limits):
    model: str = Field(
        default_factory=lambda: os.environ.get("HF_MODEL_ID") or DEFAULT_MODEL,
        description="A Hub id or a folder: a model, or a LoRA adapter whose base is then loaded.",
    )
    revision: str | None = _setting(None, "The model's branch, tag or commit on the Hub.")
    base: str | None = _setting(None, "For a model that is an adapter: a base in the place of the one that it names.")
    base_revision: str | None = _setting(None, "The branch, tag or commit of `HANDLER_BASE` on the Hub.")
    adapters: Annotated[dict[str, str], NoDecode] = _setting({}, "LoRA adapters, as `name=id_or_folder,name=...`.")
    draft: str | None = _setting(None, "A small model with the same tokenizer, which speeds up a lone reply.")
    profile: str = _setting("default", "A built-in profile's name, or the path of a profile file.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "`auto` is float32 sums on a CPU, and 16 bits on a GPU."
    )
    device: str = _setting("auto", "`cpu`, `mps`, `cuda:N`, or `auto`: every GPU, else MPS, else the CPU.")
    quantization: Literal["int8", "4bit"] | None = _setting(
        None, "Keep linear weights in 8 bits (on a GPU, the `int8` extra), or in QLoRA's 4 (the `4bit` extra)."
    )
    llama_cpp: str | None = _setting(None, "The folder of llama.cpp, for GGUF files, if it is not on PATH.")
    trust_remote_code: bool = _setting(False, "Run the Python code in the model's repository.")

    host: str | None = _setting(None, "Address to listen on; loopback, or every address on a Space.")
    port: int = _setting(7860, "Port to listen on.", ge=1, le=65535)
    api_key: SecretStr | None = _setting(None, "When set, the bearer token of the APIs and the password of the app.")
    public: bool | None = _setting(None, "Keep visitors' runs apart. On unless the app listens on loopback.")
    share: bool = Field(
        default_factory=lambda: os.environ.get("GRADIO_SHARE", "").lower() == "true",
        description="Open Gradio's public tunnel. The app is then in public mode.",
    )
    allowed_hosts: str = _setting(
        "", "Outside public mode, the names beside loopback that a request's host or origin may have: `a.org,*.b.org`."
    )
    runs_dir: Path = _setting(Path("runs"), "Where the app keeps eval runs.")

    runner: Literal["auto", "solo"] = _setting("auto", "`solo` skips the probe and runs one sequence at a time.")
    threads: int | None = _setting(None, "CPU threads; `CPU_CORES` on a Space, else torch's choice.", ge=1)
    kv_cache_mb: float | None = _setting(
        None, "KV pool size; 60% of free memory on CUDA, else up to 4096, of which cached prefixes keep 768.", gt=0
    )
    batch_size: int = _setting(64, "Sequences that run at one time.", ge=1)
    step_tokens: int | None = _setting(None, "Prompt tokens in one step; 256, or 2048 on a GPU.", ge=1)
    prefix_cache: bool = _setting(True, "Share the KV or state of equal prefixes, and the rows of equal sequences.")
    kernels: bool = _setting(True, "On a CPU, run on our compiled kernels, and not on torch's.")
    lean_layers: bool = _setting(True, "Run the common families of models in one fused pass.")
    speculation: bool = _setting(True, "Draft tokens from earlier text, and verify them in the same pass.")
    cuda_graphs: bool = _setting(True, "On one CUDA device, replay decode steps from captured graphs.")

    @property
    def address(self) -> str:
        return self.host or ("0.0.0.0" if on_space() else "127.0.0.1")

    @property
    def is_public(self) -> bool:
        return self.share or (not self.is_on_loopback if self.public is None else self.public)

    @property
    def is_on_loopback(self) -> bool:
        return self.address in LOOPBACK

    @field_validator("adapters", mode="before")
    @classmethod
    def _named_paths(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        entries = value.split(",") if isinstance(value, str) else value
        pairs = [[part.strip() for part in entry.split("=", 1)] for entry in entries]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise ValueError("write each adapter as NAME=ID_OR_DIR")
        if len({name for name, _ in pairs}) < len(pairs):
            raise ValueError("two adapters have the same name")
        return dict(pairs)

    @classmethod
    def read(cls, **given: Any) -> "Settings":
        """The environment, overridden by the arguments that were really given."""
        try:
            return cls(**{name: value for name, value in given.items() if value not in (None, "", [])})
        except ValidationError as error:
            raise LoadError(f"Bad setting {RequestError.from_validation(error)}") from None
