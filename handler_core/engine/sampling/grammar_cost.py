"""Refuses a constraint that would stall or crash the server. llguidance's own limits miss these costs."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from handler_core.errors import LimitError
from handler_core.worker import Worker

_MAX_OPERATORS = 1000  # one step through a run of optional parts costs the square of their number
_MAX_REPEATS = 20_000  # text that is forced is worked out whole, in one step
_PART = re.compile(
    r"\\[pPxuU]\{[^{}]{0,80}\}|\\.|\[(?:\\.|[^\]\\]){0,200}\]|\{\s*([0-9]{1,30})[\s,0-9]{0,30}\}|.", re.DOTALL
)
_trial = Worker(Path(__file__).with_name("grammar_worker.py"), seconds=10)


def check_patterns(constraint: object) -> None:
    """Refuse a costly regex, also within a schema. A trial would see only the start of the reply."""
    operators = 0
    for pattern in [constraint] if isinstance(constraint, str) else _patterns_in(constraint):
        lengths = [[0]]  # for each open group, how much each of its parts spells out
        for part in _PART.finditer(pattern):
            operators += part[0] in "(?*" or bool(part[1])
            if part[0] == "(":
                lengths.append([0])
            elif part[0] == ")" and len(lengths) > 1:
                inner = sum(lengths.pop())
                lengths[-1].append(inner)
            elif part[1]:
                lengths[-1][-1] *= max(1, int(part[1]))
                if lengths[-1][-1] > _MAX_REPEATS:
                    raise LimitError(f"repeats a part past the limit of {_MAX_REPEATS:,} characters")
            else:
                lengths[-1].append(1)
        if operators > _MAX_OPERATORS:
            raise LimitError(f"is past the limit of {_MAX_OPERATORS:,} groups, repeats and optional parts")


@lru_cache(maxsize=256)
def compiles_in_time(grammar: str) -> bool:
    return bool(_trial.ask(grammar))


def _patterns_in(schema: object) -> Iterator[str]:
    for key, value in (
        schema.items() if isinstance(schema, dict) else enumerate(schema) if isinstance(schema, list) else ()
    ):
        if key == "pattern" and isinstance(value, str):
            yield value
        if key == "patternProperties" and isinstance(value, dict):
            yield from value
        yield from _patterns_in(value)
