"""What a run folder holds. A change here needs a new format version and a migration."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from evals.sets import EvalSet
from handler_core.model_info import ModelInfo
from handler_core.recipe import Example, Recipe

FORMAT_VERSION = 2
NOT_GENERATED = "not_generated"  # the finish reason where only likelihoods were wanted


class Origin(BaseModel):
    """How the model was loaded, so that an export can load it the same way."""

    endpoint: str | None = None
    adapters: dict[str, str] = {}  # name to Hub id or folder
    folders: dict[str, str] = {}  # each model, base and adapter that is a folder, to its absolute path
    profile: dict[str, Any] = {}
    trust_remote_code: bool = False


class RunSet(EvalSet):
    """A set with all that it came to mean in a run."""

    examples: list[Example] = Field([])
    example_rows: list[Any] = Field([])  # what they were made of
    info: ModelInfo | None = None  # until its model has been loaded
    origin: Origin = Origin()

    def values_on(self, loaded_model: str) -> dict[str, Any]:
        """The values that make this set again from the run's own cases, which lack the rows that became examples."""
        values = {name: value for name, value in self.values.items() if name != "shots"}
        if self.example_rows:
            values["shots"] = self.example_rows
        if self.info and self.info.model != loaded_model:
            values["model"] = self.info.model
        return values

    @property
    def recipe(self) -> Recipe:
        mode = "raw" if self.info and not self.info.template else self.mode
        return Recipe(
            system=self.system, template=self.template, examples=self.examples, prefill=self.prefill, mode=mode
        )


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    updated: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    source: str
    spec: dict[str, Any]  # what was last asked for; `sets` may also hold those of earlier commands
    sets: list[RunSet]
    repeats: int = 1
    seed: int = 0
    scorers: list[str] = []  # the names of the scores, the deciding one first
    lower_is_better: list[str] = []
    notes: list[str] = []
    versions: dict[str, str] = {}


class Generated(BaseModel):
    """What the model wrote for one task."""

    text: str = ""
    finish_reason: str = "error"
    earlier_texts: list[str] = []  # its replies to the turns before the last
    tagged_text: str | None = None  # the text with <think> and <tool_call> tags, where the model marks them otherwise
    starts_in_reasoning: bool = False  # the prompt had opened it
    likelihoods: dict[str, tuple[float, int]] = {}  # by the digest of a continuation: its logprob and its tokens
    prompt_tokens: int = 0
    new_tokens: int = 0
    tokens_per_second: float | None = None
    mean_logprob: float | None = None
    warnings: list[str] = []
    error: str | None = None


class Output(Generated):
    """A line of results.jsonl."""

    case_id: str
    case_key: str = ""  # joins it to its case; empty in format 1
    set: str
    repeat: int
    seed: int
    key: str  # covers all that decides the text
    scores: dict[str, float] = {}
    reasons: dict[str, str] = {}
    details: dict[str, Any] = {}  # what a score's own table is made of
    faults: list[str] = []
    score_error: str | None = None
    score_key: str = ""  # covers all that decides the scores

    def belongs_to(self, case_key: str | None) -> bool:
        """`case_key` is that of the case with this output's id, if there is one."""
        return case_key is not None and self.case_key in ("", case_key)


class Vote(BaseModel):
    """A line of votes.jsonl. It keeps both texts, so that it outlives a change of the sets."""

    case_id: str
    prompt: Any
    sets: tuple[str, str]
    keys: tuple[str, str]
    texts: tuple[str, str]
    winner: Literal[0, 1] | None  # None is a tie
