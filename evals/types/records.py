"""What a run folder holds. A change here needs a new format version and a migration."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from evals.types.cases import digest
from evals.types.sets import EvalSet
from handler_core.models.info import ModelInfo
from handler_core.params import BASE
from handler_core.prompts.recipe import Example, Recipe

FORMAT_VERSION = 2
TUNED = "tuned"  # the name of a tuning's winner
NOT_GENERATED = "not_generated"  # the finish reason where only likelihoods were wanted


class Origin(BaseModel):
    """How the model was loaded, so that an export can load it the same way."""

    endpoint: str | None = None
    adapters: dict[str, str] = {}  # name to Hub id or folder
    folders: dict[str, str] = {}  # each model, base and adapter that is a folder, to its absolute path
    profile: dict[str, Any] = {}
    trust_remote_code: bool = False


class Checkpoint(BaseModel):
    """What is measured of a checkpoint beside the task."""

    key: str  # covers its weights and its base's
    step: int | None = None
    training_loss: float | None = None
    general: list[float] = []  # its score on each prompt of the general set
    drift: float | None = None  # in nats a token


class RunSet(EvalSet):
    """A set with all that it came to mean in a run."""

    examples: list[Example] = Field([])
    example_rows: list[Any] = Field([])  # what they were made of
    info: ModelInfo | None = None  # until its model has been loaded
    origin: Origin = Origin()
    checkpoint: Checkpoint | None = None

    @property
    def adapter(self) -> str:
        assert self.info
        return self.parameters.get("adapter") or self.info.defaults.get("adapter") or self.info.default_adapter or BASE

    @property
    def has_chat_template(self) -> bool:
        return not self.info or self.info.adapter_templates.get(self.adapter, bool(self.info.template))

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
        mode = self.mode if self.has_chat_template else "raw"
        return Recipe(
            system=self.system, template=self.template, examples=self.examples, prefill=self.prefill, mode=mode
        )


class Sequential(BaseModel):
    """Where a run under `until_sure` stands."""

    looks: int  # that it may take, which its tests are corrected for
    margin: float
    prompts: dict[str, int] = {}  # how many each set is due
    dropped: dict[str, str] = {}  # each beaten set, to the one that beat it
    ending: Literal["winner", "equal", "prompts", "budget", "rescored"] | None = None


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
    judge: str = ""
    judged: list[str] = []  # the scores that it gives
    sequential: Sequential | None = None
    train_overlap: dict[str, Literal["exactly", "nearly"]] = {}  # by case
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
    first_token: dict[str, float] = Field({}, exclude=True)  # its alternatives' logprobs, where a task asks for them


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


def scores_digest(outputs: Iterable[Output], score: str) -> str:
    """A conclusion that was drawn from these scores holds only while this stays the same."""
    return digest(sorted((each.set, each.key, each.scores[score]) for each in outputs if score in each.scores))


class Judgement(BaseModel):
    """A line of judgements.jsonl."""

    key: str  # covers the judge and all that it was shown
    probability: float  # of the first of its two answers
    from_text: bool = False


class Vote(BaseModel):
    """A line of votes.jsonl. It keeps both texts, so that it outlives a change of the sets."""

    case_id: str
    prompt: Any
    sets: tuple[str, str]
    keys: tuple[str, str]
    texts: tuple[str, str]
    winner: Literal[0, 1] | None  # None is a tie
