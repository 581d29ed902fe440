"""What a fine-tune has lost: its score on the general set, and its drift from the base."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from scipy import special

from evals.datasets import BUILT_IN_SETS, ReadOptions, read_cases
from evals.runs.context import EvalContext
from evals.runs.progress import Progress
from evals.runs.tasks import planned_outputs
from evals.scorers import Scoring
from evals.store.folder import explained
from evals.training.trainer_folder import progress_of
from evals.types.cases import digest
from evals.types.records import Checkpoint, Generated, RunSet
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.params import BASE
from handler_core.settings import Limits

_LIKELIEST = 512  # of the base's tokens; the others count as one
_PROMPTS_PER_BATCH = 64


class Forgetting:
    def __init__(self, context: EvalContext, earlier: list[RunSet]) -> None:
        self._context = context
        self._cases = read_cases(BUILT_IN_SETS["general"], ReadOptions(), Limits()).cases
        self._scoring = Scoring.choose(["contains"], self._cases)
        self._known = {each.checkpoint.key: each.checkpoint for each in earlier if each.checkpoint}
        self._base_key = ""
        self._base: dict[str, Any] = {}  # its prompts and replies as tokens, and its distributions on them

    def measured(self, eval_set: RunSet) -> RunSet:
        """Its model is loaded, unless it was measured before. The base comes before the others."""
        info, origin = eval_set.info, eval_set.origin
        assert info
        weights = digest(
            info.revision, info.precision, info.adapters.get(eval_set.adapter), [each.key for each in self._cases]
        )
        if is_base := eval_set.name == BASE:
            self._base_key, self._base = weights, self._stored_base(weights)
        key = digest(weights, self._base_key)
        if key not in self._known or (is_base and not self._base):
            bare = RunSet(name=eval_set.name, parameters={"adapter": eval_set.adapter, "temperature": 0}, info=info)
            backend = self._context.backends.open(eval_set)
            if not hasattr(backend, "core"):
                raise RequestError("needs the model in this process, and not on a server or a cluster", "forgetting")
            general, replies = self._answer(backend.core, bare)
            if self._context.stop.is_set():
                return eval_set
            if is_base:
                self._read_base(backend.core, bare, replies)
            drift = 0.0 if is_base else self._drift(backend.core, bare) if self._base else None
            self._known[key] = Checkpoint(key=key, general=general, drift=drift)
        folder = Path(origin.adapters.get(eval_set.adapter, info.model))
        step, loss = (0, None) if is_base else progress_of(folder)
        checkpoint = self._known[key].model_copy(update={"step": step, "training_loss": loss})
        return eval_set.model_copy(update={"checkpoint": checkpoint})

    def _answer(self, core: Any, bare: RunSet) -> tuple[list[float], list[Any]]:
        """Its score on each prompt, and its replies with their tokens."""
        planned = list(planned_outputs(self._cases, [bare], Spec(data=[])))
        progress = Progress(total=len(planned), unit=f"general prompts for {bare.name}")
        replies: list[Any] = []
        while (batch := planned[len(replies) :][:_PROMPTS_PER_BATCH]) and not self._context.stop.is_set():
            replies += core.generate(
                [core.prepare(each.task.prompt, each.task.parameters, background=True) for each in batch]
            )
            progress.made = len(replies)
            self._context.on_progress(progress)
        scores = []
        for own, reply in zip(planned, replies, strict=False):
            generated = Generated(**reply.summary(), starts_in_reasoning=reply.request.starts_in_reasoning)
            scores.append(self._scoring.apply(own.with_result(generated), own.case, bare).scores["contains"])
        return scores, replies

    def _read_base(self, core: Any, bare: RunSet, replies: list[Any]) -> None:
        texts = [(each.request.prompt_ids + each.ids, len(each.request.prompt_ids)) for each in replies]
        tokens = _distributions(core, bare, texts, [_LIKELIEST] * len(texts))
        self._base = {
            "key": self._base_key,
            "tokens": np.concatenate([ids for ids, _ in texts]),
            "lengths": np.array([(len(ids), start) for ids, start in texts]),
            "ids": np.stack([each.ids for each in tokens]).astype(np.int32),
            "logprobs": np.stack([each.logprobs for each in tokens]),
        }
        with explained(self._context.folder.path):
            np.savez(self._context.folder.drift_file, **self._base)

    def _stored_base(self, key: str) -> dict[str, Any]:
        with (
            suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
            np.load(self._context.folder.drift_file) as stored,
        ):
            return dict(stored) if stored["key"] == key else {}
        return {}

    def _drift(self, core: Any, bare: RunSet) -> float | None:
        """The mean of KL(base, this set) over the tokens of the base's replies. None for a smaller vocabulary."""
        lengths, starts = self._base["lengths"].T
        if max(self._base["ids"].max(), self._base["tokens"].max()) >= core.vocabulary.size:
            return None
        texts = [
            (ids.tolist(), int(start))
            for ids, start in zip(np.split(self._base["tokens"], lengths.cumsum()), starts, strict=False)
        ]
        tokens = _distributions(core, bare, texts, np.split(self._base["ids"], (lengths - starts).cumsum()))
        base, own = (
            _with_rest(each) for each in (self._base["logprobs"], np.stack([each.logprobs for each in tokens]))
        )
        return max(0.0, float(special.rel_entr(base, own).sum(-1).mean()))


def _distributions(core: Any, bare: RunSet, texts: list[tuple[list[int], int]], among: list[Any]) -> list[Any]:
    requests = [
        core.prepare_distributions(*text, bare.parameters, own) for text, own in zip(texts, among, strict=False)
    ]
    batches = (requests[start : start + _PROMPTS_PER_BATCH] for start in range(0, len(requests), _PROMPTS_PER_BATCH))
    return [token for batch in batches for reply in core.generate(batch) for token in reply.scored_prompt]


def _with_rest(logprobs: Any) -> Any:
    """As probabilities, with one more column for all other tokens. float32 cannot tell a smaller rest from none."""
    listed = np.exp(logprobs.astype(float).clip(min=-700))
    return np.column_stack([listed, (1 - listed.sum(-1)).clip(min=1e-6)])
