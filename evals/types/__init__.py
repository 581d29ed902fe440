"""The nouns that all other packages share: cases, sets, options, the spec, and a run's records."""

from evals.types.cases import Case, digest, fields_of
from evals.types.mapping import NO_REFERENCE, AnswerAs, FieldMapping
from evals.types.notes import Note
from evals.types.options import COMPARING, OPTIONS, READING, RECIPE, SEARCH, Options
from evals.types.outputs import Output
from evals.types.progress import Progress
from evals.types.records import TUNED, RunSet, Vote
from evals.types.sets import RECIPE_KEYS, by_name, format_values, parse_values
from evals.types.spec import Spec

# What a way in needs of them.
__all__ = [
    "COMPARING", "NO_REFERENCE", "OPTIONS", "READING", "RECIPE", "RECIPE_KEYS", "SEARCH", "TUNED", "AnswerAs", "Case",
    "FieldMapping", "Note", "Options", "Output", "Progress", "RunSet", "Spec", "Vote", "by_name",
    "digest", "fields_of", "format_values", "parse_values",
]  # fmt: skip
