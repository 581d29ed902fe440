"""Which set to ship, and how sure that is."""

from dataclasses import dataclass

from evals.analysis.results import Results
from evals.analysis.statistics import ALPHA, paired


@dataclass(frozen=True)
class Recommendation:
    set: str | None  # None where no set is shown to be better than another
    sentence: str


def recommend(results: Results, score: str | None = None) -> Recommendation:
    """The best set was picked after looking, so its tests are corrected for every pair that could have been tested."""
    score = results.score_named(score)
    table = results.per_case(score).dropna(axis=1, how="all").dropna()
    if table.empty:
        return Recommendation(None, "Nothing to recommend yet: no prompt is scored in every set.")
    best = str((results.sign(score) * table.mean()).idxmax())
    others = [name for name in table if name != best]
    if not others:
        return Recommendation(best, f"{best} is the only set: its {score} is {table[best].mean():.3f}.")
    pairs = len(others) * (len(others) + 1) / 2
    beaten = [name for name in others if paired(table[best], table[name]).p * pairs < ALPHA]
    if not beaten:
        return Recommendation(None, f"No set is shown to be better than another; {best} has the best {score}.")
    close = [name for name in others if name not in beaten]
    sentence = f"Ship {best}: it is better than {', '.join(beaten)}, with 95% confidence."
    return Recommendation(best, f"{sentence} {', '.join(close)} may be as good." if close else sentence)
