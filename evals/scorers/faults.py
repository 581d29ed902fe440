"""What can be wrong with a reply, whatever the question was."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import yaml

from evals.context import EvalContext
from evals.scorers.types import Outcome, Sample, Score, Scorer
from evals.types.outputs import Turn
from evals.types.records import ScoreInfo

FAULTS = ("cut_off", "empty", "looping", "leaking", "still_thinking")
CLEAN = "clean"

_TURN_MARK = re.compile(r"<\|[\w:]{2,30}\|>|\[/?INST\]|<</?SYS>>|</?s>(?!\w)|<(?:start|end)_of_turn>", re.IGNORECASE)
_ROLE_LINE = re.compile(
    r"^(?:#{2,3} ?)?(?:user|assistant|human|system) ?:|^### ?(?:instruction|response):|^(?:user|assistant)$",
    re.IGNORECASE | re.MULTILINE,
)
_SPEAKERS = {"user", "human", "system", "bot", "ai", "model"}
_CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)
_MAX_YAML = 20_000  # characters
_MIN_LOOP_BYTES = 60
_TAIL_BYTES = 600
_LOOP_RATIO = 3.2


@dataclass(frozen=True)
class CleanScorer(Scorer):
    """1 for a reply without a fault."""

    name: str = CLEAN
    info: ScoreInfo = field(default_factory=lambda: ScoreInfo(evidence="faults"))

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        return [
            Score(float(not sample.output.faults), ", ".join(sample.output.faults) or "it has no fault")
            for sample in samples
        ]


def faults_of(turn: Turn, finish_reason: str) -> list[str]:
    text = turn.text
    is_empty = not text.strip() or not (turn.answer.strip() or turn.tool_calls or turn.is_unfinished)
    found = (finish_reason == "length", is_empty, _loops(text), _leaks(text), turn.is_unfinished)
    return [name for name, present in zip(FAULTS, found, strict=True) if present]


def _leaks(text: str) -> bool:
    """Tell whether a reply writes the marks of another turn. In code or in YAML, `user:` is only a key."""
    prose = _CODE_BLOCK.sub("", text)
    with_roles = [paragraph for paragraph in prose.split("\n\n") if _ROLE_LINE.search(paragraph)]
    are_keys = not with_roles or bool(_yaml_keys(prose)) or all(_yaml_keys(part) - _SPEAKERS for part in with_roles)
    return bool(_TURN_MARK.search(text)) or not are_keys


def _yaml_keys(text: str) -> set[str]:
    """Return the keys of a mapping. A transcript has none: its roles have capitals, or the assistant speaks too."""
    try:
        nodes = [*yaml.compose_all(text[:_MAX_YAML], yaml.BaseLoader)]
    except (yaml.YAMLError, RecursionError):
        return set()
    keys = {str(key.value) for node in nodes if isinstance(node, yaml.MappingNode) for key, _ in node.value}
    return keys if "assistant" not in keys and all(map(str.islower, _ROLE_LINE.findall(text))) else set()


def _loops(text: str) -> bool:
    """Prose and code shrink to about half. An ending that shrinks to under a third says one thing over and over."""
    data = re.sub(r"\s+", " ", text).encode()
    tails = (data[-size:] for size in (_TAIL_BYTES, _TAIL_BYTES // 4))
    return any(len(tail) >= _MIN_LOOP_BYTES and len(tail) / len(zlib.compress(tail)) > _LOOP_RATIO for tail in tails)
