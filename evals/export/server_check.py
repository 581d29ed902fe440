"""Replays a run's rows against a served copy, and finds the cause if it answers otherwise."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from rapidfuzz.distance import Prefix

from evals.analysis.server_differences import Cause, Diagnosis, Pairs, by_endings, by_lengths, is_same
from evals.export.clients import Client
from evals.export.contents import MARGIN, ExportSpec
from evals.runs.stored import StoredRun
from evals.scorers import Sample
from evals.scorers.types import Score
from evals.statistics.intervals import paired
from evals.types.outputs import Generated, Output
from handler_core.errors import HandlerError, RequestError
from handler_core.params import BASE, FILTERS, Params, constraints_in
from handler_core.wording import list_names

if TYPE_CHECKING:
    from evals.export.evaluated import EvaluatedModel

ROWS = 24
_NEAR_TIE = 0.7  # nats: our token is at most twice as likely
_NO_ROUNDING = 4  # nats: too much to let pass even once
_UNLIKELY = 0.15  # nats a token; rounding stays far below
_SPARE_TOKENS = 16  # past the evaluated reply, which show whether the server would have gone on
_SAMPLING = ("temperature", *FILTERS, "repetition_penalty", "presence_penalty", "frequency_penalty")
_GGUF = "Make the GGUF with llama.cpp's converter, as `export --to gguf` does."
_LEVEL = 0.01  # for what only a test can show of sampled replies


Scores = list[float | None]  # None where a row has nothing to score against


@dataclass(frozen=True)
class Verification:
    same: int
    of: int
    cause: Cause | None
    passed: bool
    evidence: list[str]


class Verifier:
    def __init__(self, spec: ExportSpec, client: Client, rows: int = ROWS) -> None:
        assert spec.run
        self._spec, self._client = spec, client
        self._run: StoredRun = spec.run
        self._params, self._notes = Params.model_validate(spec.parameters), list[str]()
        self._unsent: set[str] = set()
        outputs = sorted(replayable(spec), key=lambda output: -output.prompt_tokens)  # the longest is always among them
        self._outputs = [outputs[at * len(outputs) // min(rows, len(outputs))] for at in range(min(rows, len(outputs)))]
        self._cases = [self._run.cases[output.case_id] for output in self._outputs]

    def verify(self, margin: float = MARGIN) -> Verification:
        """Compare the server's replies with the evaluated ones.

        A sampled set is compared by greedy replies, and then by its sampled ones as a whole.
        """
        served = self._served({})
        if all(reply.error for reply in served) and not any(reply.is_too_long for reply in served):
            raise HandlerError(f"Every request failed. The first: {served[0].error}")
        plain = list(zip(self._outputs, served, strict=True))
        if self._params.greedy and all(is_same(*pair) for pair in plain):
            warning = by_lengths(plain)
            return Verification(len(plain), len(plain), None, True, [f"But: {warning.evidence}"] if warning else [])
        if self._unsent and self._params.greedy:
            claim = f"The set was evaluated with {list_names(sorted(self._unsent))}, which this server cannot take."
            return Verification(sum(is_same(*pair) for pair in plain), len(plain), "sampling", False, [claim])

        stated = self._served({name: getattr(self._params, name) for name in _SAMPLING} | {"temperature": 0})
        rendering = self._client.rendered(self._cases[-1])
        self._client.close()
        greedy = self._outputs if self._params.greedy else self._model.replies(self._cases, {"temperature": 0})
        pairs = list(zip(greedy, stated, strict=True))
        diagnosis = self._of_prompts(plain, rendering) or by_endings(pairs) or self._of_replies(plain, pairs)
        passed = diagnosis is None or diagnosis.cause == "precision"
        if passed and (scores := served_scores(self._spec, self._outputs, served)):
            name, (ours, theirs) = scores[0], ([value for value in side if value is not None] for side in scores[1:])
            drop = self._run.sign(name) * (fmean(ours) - fmean(theirs))
            self._notes.append(f"On these rows, {name} was {fmean(ours):.3f}, and is {fmean(theirs):.3f} as served.")
            if drop > margin + 1e-9 and (self._params.greedy or paired(ours, theirs).p < _LEVEL):
                self._notes.append(f"That is more than the margin of {margin:g}.")
                passed, diagnosis = False, diagnosis or Diagnosis("sampling", "Only the sampled replies score lower.")
        same = sum(is_same(*pair) for pair in (plain if self._params.greedy else pairs))
        evidence = [diagnosis.evidence] if diagnosis else []
        return Verification(
            same, len(plain), diagnosis and diagnosis.cause, passed, [*evidence, *dict.fromkeys(self._notes)]
        )

    @cached_property
    def _model(self) -> "EvaluatedModel":
        from evals.export.evaluated import EvaluatedModel  # it imports torch, which takes seconds

        return EvaluatedModel(self._spec)

    def _served(self, stated: dict[str, Any]) -> list[Generated]:
        """Ask as the export's README says: with what the folder cannot carry, where the server takes it.

        Replies are limited only once a server is seen to go on and on, or where all parameters are `stated`.
        """
        replies, is_limited = [], bool(stated)
        for case, output in zip(self._cases, self._outputs, strict=True):
            constraint = {name: self._spec.parameters[name] for name in constraints_in(self._spec.parameters)}
            row_parameters = self._client.duties | constraint | self._spec.parameters_of(case)
            unsent = [name for name, value in row_parameters.items() if not self._client.can_send(name, value)]
            self._unsent.update(unsent)
            self._notes += [f"This server's API cannot carry {name}, so it was not sent." for name in unsent]
            length = output.new_tokens if self._params.greedy else self._params.max_new_tokens
            sendable = {
                name: value for name, value in (stated | row_parameters).items() if self._client.can_send(name, value)
            }
            limit = {"max_new_tokens": length + _SPARE_TOKENS} if is_limited else {}
            replies.append((self._client.state if stated else self._client.ask)(case, sendable | limit))
            is_limited |= replies[-1].new_tokens > self._params.max_new_tokens + _SPARE_TOKENS
        return replies

    def _of_prompts(self, pairs: Pairs, rendering: str | None) -> Diagnosis | None:
        if refusal := next((reply.error for _, reply in pairs if reply.is_too_long), None):
            return Diagnosis("truncated", f"The server refuses the longest prompt: {refusal}")
        diagnosis = by_lengths(pairs)
        if rendering is None or (diagnosis and diagnosis.cause == "truncated"):
            return diagnosis
        ours = self._model.prompt_text(self._cases[-1])
        lacking = ours.removesuffix(rendering)
        if not lacking and diagnosis:
            return Diagnosis("prompt", f"{diagnosis.evidence} The text is the same, so its tokenizer differs. {_GGUF}")
        if not diagnosis and lacking != ours:  # it lacks at most the BOS, which its tokenizer adds
            return None
        at = max(0, Prefix.similarity(ours, rendering) - 30)
        beside = f"\n  evaluated: {ours[at:][:200]!r}\n  served:    {rendering[at:][:200]!r}"
        return Diagnosis("prompt", (diagnosis.evidence if diagnosis else "The server writes another prompt.") + beside)

    def _of_replies(self, plain: Pairs, stated: Pairs) -> Diagnosis | None:
        """Find why replies differ, from those of a plain client and those asked greedily with all stated."""
        if error := next((reply.error for _, reply in (*plain, *stated) if reply.error), None):
            raise HandlerError(f"A request failed: {error}")
        differing = {at: pair for at, pair in enumerate(stated) if not is_same(*pair)}
        gaps = [self._model.gap(self._cases[at], *pair) for at, pair in differing.items()]
        are_many_wide = len(stated) < 10 * sum(gap > 3 * _NEAR_TIE for gap in gaps)
        if gaps and (median(gaps) > _NEAR_TIE or are_many_wide or max(gaps) > _NO_ROUNDING):
            claim = f"Where replies part, our model finds the served token up to {max(gaps):.1f} nats less likely."
            return Diagnosis("weights", claim + self._written_by_another(stated))
        excess = [
            self._model.surprise(self._cases[at], served) - self._model.surprise(self._cases[at], ours)
            for at, (ours, served) in differing.items()
        ]
        if 2 * len(excess) > len(stated) and fmean(excess) > _UNLIKELY:  # to an unsure model, every parting is a tie
            claim = f"Our model finds the served tokens {fmean(excess):.2f} nats less likely than its own."
            return Diagnosis("weights", claim + self._written_by_another(stated))
        if another := self._written_by_another(stated):
            return Diagnosis("weights", another.strip())
        if differing and (count := self._written_by_base(stated)) > max(
            0.8 * len(stated), len(stated) - len(differing)
        ):
            return Diagnosis("weights", f"{count} replies are those of the base, without the adapter.")
        if evidence := self._sampling(plain, stated):
            return Diagnosis(
                "sampling", f"{evidence} State the parameters in the server's defaults, or in each request."
            )
        if not self._params.greedy and not gaps:
            return None
        return Diagnosis(
            "precision", f"{len(gaps)} replies part only at near ties, by at most {max(gaps, default=0):.2f} nats."
        )

    def _sampling(self, plain: Pairs, stated: Pairs) -> str:
        before, after = (sum(is_same(*pair) for pair in pairs) for pairs in (plain, stated))
        if self._params.greedy:  # a near tie may fall either way from one request to the next
            changed = [
                self._model.gap(case, ours, reply)
                for case, (ours, reply), (_, again) in zip(self._cases, plain, stated, strict=True)
                if not is_same(ours, reply) and reply.text != again.text
            ]
            is_sampling = after > before and (len(changed) > len(plain) / 4 or max(changed, default=0) > _NEAR_TIE)
            return f"With the parameters stated, {after} replies are as evaluated." if is_sampling else ""
        ours, theirs = (
            [self._model.surprise(case, pair[side]) for case, pair in zip(self._cases, plain, strict=True)]
            for side in (0, 1)
        )
        difference = paired(theirs, ours)
        return (
            f"It samples {'more' if difference.mean > 0 else 'less'} freely than the set did."
            if difference.p < _LEVEL
            else ""
        )

    def _written_by_another(self, stated: Pairs) -> str:
        served = {case.id: reply for case, (_, reply) in zip(self._cases, stated, strict=True)}
        counts = {
            name: sum(
                is_same(output, served[output.case_id])
                for output in outputs
                if output.case_id in served and not output.repeat
            )
            for name, outputs in self._run.by_set.items()
            if self._run.set_named(name).recipe == self._spec.chosen.recipe and name != self._spec.chosen.name
        }
        name = max(counts, key=counts.__getitem__, default="")
        is_another = name and counts[name] > max(len(stated) / 2, sum(is_same(*pair) for pair in stated))
        return f" {counts[name]} replies are those of the set {name}." if is_another else ""

    def _written_by_base(self, stated: Pairs) -> int:
        if not self._model.has_base:
            return 0
        of_base = self._model.replies(self._cases, {"temperature": 0, "adapter": BASE})
        return sum(is_same(ours, served) for ours, (_, served) in zip(of_base, stated, strict=True))


def replayable(spec: ExportSpec, *, with_repeats: bool = False) -> list[Output]:
    """Return the set's outputs that are one reply to one request."""
    outputs = [
        output
        for output in (spec.run.by_set[spec.chosen.name] if spec.run else ())
        if output.has_reply and len(output.turns) == 1 and not output.error and (with_repeats or not output.repeat)
    ]
    if not outputs:
        raise RequestError("This set has no reply of one turn to replay.")
    return outputs


def served_scores(
    spec: ExportSpec, outputs: list[Output], served: list[Generated]
) -> tuple[str, Scores, Scores] | None:
    """Score the evaluated and the served replies, by the first scorer that needs no model and no code.

    There is none where a judge or the user's code decides, since a lesser score may miss what that would see.
    """
    run = spec.run
    assert run
    deciding = run.of_rows(spec.score or run.score_named(None))
    names = [*run.scores] if run.scores[deciding].evidence == "likelihood" else [deciding]
    if not (scorer := next(filter(None, (run.plain_scorer(name, may_be_slow=True) for name in names)), None)):
        return None
    ours, theirs = (
        scorer.scores_of([Sample(reply, run.cases[reply.case_id], spec.chosen) for reply in replies])
        for replies in (outputs, map(_as_served, outputs, served))
    )
    if not any(isinstance(score, Score) for score in ours):
        return None
    pairs = [
        (mine.value, other.value if isinstance(other, Score) else 0.0) if isinstance(mine, Score) else (None, None)
        for mine, other in zip(ours, theirs, strict=True)
    ]
    return scorer.name, [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _as_served(output: Output, reply: Generated) -> Output:
    served = {} if is_same(output, reply) else {"turns": reply.turns, "finish_reason": reply.finish_reason}
    return output.model_copy(update=served)
