"""What a run folder holds. A change here needs a new format version and a migration."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from evals.sets import ParameterSet
from handler_core.model_info import ModelInfo

FORMAT_VERSION = 1


class Origin(BaseModel):
    """How the model was loaded, so that an export can load it the same way."""

    endpoint: str | None = None
    adapters: dict[str, str] = {}  # name to Hub id or folder
    profile: dict[str, Any] = {}
    trust_remote_code: bool = False


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    updated: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    source: str
    model: ModelInfo
    origin: Origin = Origin()
    sets: list[ParameterSet]
    repeats: int = 1
    seed: int = 0
    scorers: list[str] = []
    notes: list[str] = []
    versions: dict[str, str] = {}


class Generated(BaseModel):
    """What the model wrote for one task."""

    text: str = ""
    finish_reason: str = "error"
    earlier_texts: list[str] = []  # its replies to the turns before the last
    prompt_tokens: int = 0
    new_tokens: int = 0
    tokens_per_second: float | None = None
    mean_logprob: float | None = None
    warnings: list[str] = []
    error: str | None = None


class Output(Generated):
    """A line of results.jsonl."""

    case_id: str
    set: str
    repeat: int
    seed: int
    key: str  # covers all that decides the text
    scores: dict[str, float] = {}
    faults: list[str] = []
    score_error: str | None = None
    score_key: str = ""  # covers all that decides the scores


class Vote(BaseModel):
    """A line of votes.jsonl. It keeps both texts, so that it outlives a change of the sets."""

    case_id: str
    prompt: Any
    sets: tuple[str, str]
    keys: tuple[str, str]
    texts: tuple[str, str]
    winner: Literal[0, 1] | None  # None is a tie
