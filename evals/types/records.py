"""What a run folder holds. A change here needs a new format version and a migration."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, InstanceOf

from evals.types.cases import Case, cases_named
from evals.types.mapping import FieldMapping
from evals.types.notes import Note
from evals.types.outputs import Generated
from evals.types.sets import EvalSet, is_gguf
from evals.types.spec import Spec
from handler_core.models.fingerprints import LIVE
from handler_core.models.info import ModelInfo
from handler_core.params import BASE
from handler_core.prompts import Chat
from handler_core.prompts.recipe import Example, Recipe
from handler_core.retrieval.index import Index

FORMAT_VERSION = 4
TUNED = "tuned"  # the name of a tuning's winner

Overlap = Literal["exactly", "nearly", "searched"]  # how a test row was seen before: in training, or by a search
Evidence = Literal[
    "class",  # the reply picks the right one of a few
    "match",  # it gives the reference's answer
    "distance",  # its number is near the reference's
    "meaning",  # a model finds that it says what a text says
    "overlap",  # it shares words with the reference
    "check",  # it passes a test of its form or its effect
    "faults",  # nothing is plainly wrong with it
    "likelihood",  # how well the model predicts the reference
    "judgement",  # a judge says that it meets a rubric
    "preference",  # a judge prefers it to the first set's
    "unknown",  # a user's own scorer
]
Phase = Literal["search", "generation", "scoring", "forgetting"]


class Origin(BaseModel):
    """The way in which a model was loaded, so that an export can load it in the same way."""

    endpoint: str | None = None
    digest: str = ""  # of a server's weights, where it tells
    adapters: dict[str, str] = {}  # name to Hub id or folder
    folders: dict[str, str] = {}  # each model, base and adapter that is a folder, to its absolute path
    profile: dict[str, Any] = {}
    trust_remote_code: bool = False


class Checkpoint(BaseModel):
    """The measures of a checkpoint beside the task."""

    key: str = ""  # covers its weights and its base's, once `general` is measured
    step: int | None = None
    training_loss: float | None = None
    general: list[float] = []  # its score on each prompt of the general set
    drift: float | None = None  # in nats a token
    in_training: bool = False  # it was evaluated in memory, by the callback


class DoubtedLabel(BaseModel):
    """A row whose class the floor would not give it, when it is fitted to the other rows."""

    case_id: str
    is_training_row: bool
    reference: str
    answer: str
    probability: float
    is_sure: bool  # otherwise it takes a set that agrees


class RunSet(EvalSet):
    """A set with all that it came to mean in a run."""

    examples: list[Example] = Field([])
    example_rows: list[Any] = Field([])  # what they were made of
    constraint: dict[str, Any] = Field({})  # the parameter that `constrain` came to mean
    info: ModelInfo | None = None  # until its model has been loaded
    origin: Origin = Origin()
    checkpoint: Checkpoint | None = None
    unstated: dict[str, Any] = Field({})  # the run's sampling values, where its model's own defaults differ
    chosen_on: list[str] = Field([])  # the identities of the rows on which a search chose it
    seconds_alone: list[float] = Field([])  # of some requests, each sent with no other beside it

    index_digest: str = Field("", pattern=r"^[0-9a-f]*$")  # names the file of its index
    index: InstanceOf[Index] | None = Field(None, exclude=True)  # of the floor, or of its nearest examples
    doubted: list[DoubtedLabel] = Field([])  # the floor's

    @property
    def is_floor(self) -> bool:
        return bool(self.index_digest) and not self.nearest

    @property
    def uses_model(self) -> bool:
        return not (self.replies or self.is_floor)

    @property
    def adapter(self) -> str:
        assert self.info
        return self.parameters.get("adapter") or self.info.defaults.get("adapter") or self.info.default_adapter or BASE

    @property
    def server(self) -> str | None:
        """Return what tells the set's server from another: its URL, or the GGUF file that we served."""
        return self.origin.endpoint or (self.info.model if self.info and is_gguf(self.info.model) else None)

    @property
    def was_never_saved(self) -> bool:
        return bool(self.info and self.info.revision.startswith(LIVE))

    @property
    def weights_path(self) -> Path:
        return Path(self.model or self.origin.adapters.get(self.name, ""))

    @property
    def is_gone(self) -> bool:
        """Whether it is a checkpoint whose weights are not on this disk."""
        source = self.weights_path
        return bool(self.checkpoint) and (self.was_never_saved or (source.is_absolute() and not source.exists()))

    @property
    def turn_format(self) -> dict[str, str]:
        """Return how the model's turns differ from a plain answer with tags."""
        return self.info.turn_formats.get(self.adapter, {}) if self.info else {}

    @property
    def has_chat_template(self) -> bool:
        return not self.info or self.info.adapter_templates.get(self.adapter, bool(self.info.template))

    def values_on(self, loaded_model: str) -> dict[str, Any]:
        """The values that make this set again from the run's own cases, which lack the rows that became examples."""
        if self.is_floor:
            return {}
        values = {name: value for name, value in self.values.items() if name != "shots" or self.nearest or not value}
        if self.example_rows:
            values["shots"] = self.example_rows
        if self.info and self.info.model != loaded_model and not self.replies:
            values["model"] = self.info.model
        return values

    @property
    def recipe(self) -> Recipe:
        mode = self.mode if self.has_chat_template else "raw"
        picked: dict[str, Any] = {"nearest": self.nearest, "index": self.index} if self.nearest else {}
        return Recipe(
            system=self.system,
            template=self.template,
            examples=self.examples,
            prefill=self.prefill,
            mode=mode,
            **picked,
        )


class Sequential(BaseModel):
    """The progress of a run under `until_sure`."""

    max_looks: int  # the tests are corrected for this many
    margin: float
    prompts: dict[str, int] = {}  # how many each set is due
    dropped: dict[str, str] = {}  # each beaten set, to the one that beat it
    ending: Literal["winner", "equal", "prompts", "budget", "rescored"] | None = None


class ScoreInfo(BaseModel):
    """A scorer's description of its scores. Analysis knows a score by this, and never by its name."""

    evidence: Evidence
    lower_is_better: bool = False
    is_automatic: bool = False  # it was chosen from the data
    aggregate: str = ""  # its own metrics and tables, as a key of `scorers.aggregates.AGGREGATES`
    loads_model: bool = False  # it is given in a phase of its own, once the replies are there
    field: str = ""  # of a JSON record, where it scores that alone

    @property
    def reads_references(self) -> bool:
        return self.evidence in ("class", "match", "distance", "meaning", "overlap")

    @property
    def passing(self) -> float:
        """Return the least score that is no failure. A score by degrees seldom reaches 1."""
        return {"overlap": 0.5, "distance": 0.8, "judgement": 0.5, "preference": 0.5, "unknown": 0.5}.get(
            self.evidence, 1
        )

    @property
    def sign(self) -> int:
        """Return the factor that makes a higher score the better one."""
        return -1 if self.lower_is_better else 1

    @property
    def worst(self) -> float:
        """Return a search's score for a failed output, so that no candidate wins by failing on the hard rows."""
        return 1e9 if self.lower_is_better else 0.0


class RunState(BaseModel):
    """The progress of a run. A run with open phases and no ending is still running, or was killed."""

    phases: dict[Phase, bool]  # whether each is done
    ending: Literal["stopped", "failed"] | None = None
    reason: Note | None = None  # why it failed

    @property
    def open_phases(self) -> list[Phase]:
        return [phase for phase, is_done in self.phases.items() if not is_done]


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    updated: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    source: str
    spec: Spec  # what was last asked for; `sets` may also hold those of earlier commands
    sets: list[RunSet]
    mapping: FieldMapping = FieldMapping()  # how the data was read
    scores: dict[str, ScoreInfo] = {}  # by name, the deciding one first
    state: RunState
    sequential: Sequential | None = None
    search: Literal["recipe", "parameters"] | None = None  # what a tuning searches
    train_overlap: dict[str, Overlap] = {}  # by case
    notes: list[Note] = []
    versions: dict[str, str] = {}


class Tuning(BaseModel):
    """The content of tuning.json."""

    winner: str  # described, with what finding it cost
    budget: int = 0
    tokens: int = 0
    prompt_tokens: int = 0
    parts: list[dict[str, Any]] = []  # each `part` of the winner, with the score `with` and `without` it
    trials: list[dict[str, Any]] = []


class ServerSample(BaseModel):
    """A request with its reply. Asked again, it shows whether a server still has the same model."""

    key: str
    prompt: str | Chat
    parameters: dict[str, Any]
    unstated: frozenset[str] = frozenset()
    reply: Generated
    score: float = 1


class Server(BaseModel):
    """An entry of servers.json: the model that a server had when it was last asked."""

    revision: str  # in the keys of its outputs
    digest: str = ""  # of its weights, where it tells
    samples: list[ServerSample] = []
    warnings: list[str] = []  # such as which of our parameters it refuses


class Judgement(BaseModel):
    """A line of judgements.jsonl."""

    key: str  # covers the judge and all that it was shown
    probability: float  # of the first of its two answers
    from_text: bool = False
    text: str | None = None  # the answer that it read out of an unclear reply
    contradiction: float | None = None  # of an entailment model, whose `probability` is that of entailment


class Vote(BaseModel):
    """A line of votes.jsonl. It keeps both texts, so that it outlives a change of the sets."""

    case_id: str
    prompt: Any
    sets: tuple[str, str]
    keys: tuple[str, str]
    texts: tuple[str, str]
    winner: Literal[0, 1] | None  # None is a tie
    is_one_prompt: bool  # otherwise `prompt` is only what the two prompts share


class Review(BaseModel):
    """A line of reviews.jsonl. A row's last one counts, for as long as the file has the references that it corrects."""

    case_id: str
    identity: str
    file_references: list[str]
    references: list[str] | None  # those that a person found right; None takes the decision back


def decisions(cases: list[Case], reviews: list[Review]) -> dict[str, list[str]]:
    """Return the references that a person has decided on, by case, the newest last."""
    named = cases_named((review.identity for review in reviews), cases)
    last: dict[str, list[str] | None] = {}
    for review in reviews:
        for case in named[review.identity]:
            if case.as_in_file.references == review.file_references:
                last.pop(case.id, None)
                last[case.id] = review.references
    return {id: references for id, references in last.items() if references is not None}


def reviewed(cases: list[Case], reviews: list[Review]) -> list[Case]:
    decided = decisions(cases, reviews)
    return [case.as_in_file.reviewed(decided.get(case.id)) for case in cases]
