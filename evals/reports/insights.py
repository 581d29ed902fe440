"""What every view shows of the leader beside its score: its prompt, its confidence and its mistakes."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import pandas as pd
from rapidfuzz.distance import Prefix

from evals.analysis.confidence import accuracy_by_coverage, confidence_notes
from evals.analysis.mistakes import groups_of, suspect_references
from evals.analysis.results import Results
from evals.scorers.aggregates import Breakdown
from evals.types.records import TUNED


class Insights:
    def __init__(self, results: Results, score: str, leader: str) -> None:
        self._results, self.leader = results, leader
        self.groups = groups_of(results, leader, score)
        self.suspects, self.suspect_notes = suspect_references(results, score)
        self.coverage = Breakdown(
            "Accuracy among the most confident answers", accuracy_by_coverage(results, score), False
        )
        self.confidence_notes = confidence_notes(results, score)

    def excerpt(self, case_id: str) -> str:
        """A row's prompt without the lines that all rows start with, such as few-shot examples."""
        return self._results.headline(case_id)[self._shared_start :]

    @cached_property
    def _shared_start(self) -> int:
        headlines = [*map(self._results.headline, self._results.cases)]
        first, last = min(headlines), max(headlines)  # what these two share, all do
        return first.rfind("\n", 0, Prefix.similarity(first, last)) + 1 if first != last else 0

    @cached_property
    def winning_prompt(self) -> str:
        """Of a tuning that searched the recipe, on its first row."""
        is_searched = self._results.tuning and (self._results.manifest.spec.get("tune") or {}).get("search") == "recipe"
        return self._results.as_sent(next(iter(self._results.cases)), TUNED).transcript if is_searched else ""

    @cached_property
    def parts(self) -> pd.DataFrame:
        """What each part of that prompt adds to the score on the searched rows, as text."""
        rows = {
            part["part"]: {
                "score without it": f"{part['without']:.3f}",
                "it adds": f"{part['with'] - part['without']:+.3f}",
            }
            for part in self._results.tuning.get("parts", ())
        }
        return pd.DataFrame(rows.values(), index=[*rows])

    def as_dict(self) -> dict[str, Any]:
        automation, tuning = self._results.automation, self._results.tuning
        return {
            "automation": automation and asdict(automation),
            "confidence": {
                "accuracy_by_coverage": self.coverage.table.to_dict("index"),
                "notes": self.confidence_notes,
            },
            "failure_groups": [asdict(group) | {"set": self.leader} for group in self.groups],
            "suspect_references": [asdict(suspect) for suspect in self.suspects],
            "suspect_notes": self.suspect_notes,
            "tuning": {"prompt": self.winning_prompt, "parts": tuning.get("parts", [])}
            if self.winning_prompt
            else None,
        }
