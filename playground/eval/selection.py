"""What the Results view shows. The browser holds it, so the view is a function of this and of the run folder."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from evals.runs.stored import Show, StoredRun
from evals.types import Output
from handler_core.errors import RequestError
from playground.widgets import unpacked


class Selection(BaseModel):
    run: str = ""
    score: str = ""
    baseline: str = ""
    by: str = ""
    slice: str = ""
    show: Show = "all"
    search: str = ""
    page: int = 0
    opened: str = ""  # a case
    chosen: str = ""  # the set to ship; empty for the recommended one
    reviewed: str = ""  # the set under review, which stays although the decisions may change the recommended one
    target: Literal["endpoint", "space", "generation-config", "gguf", "ollama"] = "endpoint"
    rival: str = ""  # of the baseline, in votes
    section: Literal["replies", "prompt", "review", "confidence", "votes", "details", "export", "apply"] = "replies"
    accuracy: str = Field("", pattern=r"^(0\.[5-9][0-9]?)?$")  # empty for 0.95, or else the best that can be shown
    abstains: Literal["", "yes"] = ""  # an exported handler, below the confidence that keeps that accuracy
    fallback: str = ""  # the set that answers where the chosen one is unsure

    @classmethod
    def read(cls, text: object) -> "Selection":
        try:
            return cls.model_validate(unpacked(text, {}))
        except ValidationError:
            return cls()

    def within(self, run: StoredRun) -> "Selection":
        """Return this selection with only names that the run has."""
        names = run.set_names
        baseline = self.baseline if self.baseline in names else names[0]
        others = [name for name in names if name != baseline]
        return self.model_copy(
            update={
                "score": self.score if self.score in (*run.scores, *run.metrics) else run.score_named(None),
                "baseline": baseline,
                "chosen": self.chosen if self.chosen in names else "",
                "fallback": self.fallback if self.fallback in names else "",
                "reviewed": self.reviewed if self.reviewed in names else "",
                "rival": self.rival if self.rival in others else next(iter(others), ""),
            }
        )

    @property
    def named_set(self) -> str:
        """Empty for the recommended one."""
        return (self.reviewed if self.section == "review" else "") or self.chosen

    def case_ids(self, run: StoredRun) -> list[str]:
        """Return the cases that pass the filters."""
        part = run.slices(self.by).get(self.slice) if self.by and self.slice else None
        ids = run.matrix(self.score, self.show, self.baseline).index
        wanted = self.search.strip().casefold()
        return [id for id in ids if (not part or id in part.cases) and (not wanted or _mentions(run, id, wanted))]


def clicked_output(run: StoredRun, click: Any) -> Output:
    for output in run.by_case.get(str(click.get("case")), ()):
        if (output.set, str(output.repeat)) == (str(click.get("set")), str(click.get("repeat"))):
            return output
    raise RequestError("That output is no longer part of the run.")


def _mentions(run: StoredRun, id: str, wanted: str) -> bool:
    case, outputs = run.cases[id], run.by_case.get(id, ())
    texts: list[Any] = [id, case.transcript, case.headline, *case.references]
    for output in outputs:
        texts += [output.error, *(turn.text for turn in output.turns), *output.reasons.values()]
    return any(wanted in text.casefold() for text in texts if text)
