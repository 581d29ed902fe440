"""What is measured of a checkpoint beside the task: its step, its score on the general set, and its drift."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import scipy

from evals.backends import OpenWeights
from evals.datasets import BUILT_IN_SETS, ReadOptions, read_cases
from evals.runs.evaluator import Evaluator, Recorder
from evals.scorers import Scoring
from evals.store.folder import explained
from evals.store.trainer_folder import progress_of
from evals.types.cases import digest
from evals.types.outputs import Output
from evals.types.progress import Progress
from evals.types.records import Checkpoint, RunSet
from handler_core.errors import HandlerError, RequestError
from handler_core.params import BASE
from handler_core.settings import Limits

_LIKELIEST = 512  # of the base's tokens; the others count as one


def with_step(eval_set: RunSet) -> RunSet:
    """The set with the step and the training loss that the trainer logged."""
    assert eval_set.info
    folder = Path(eval_set.origin.adapters.get(eval_set.adapter, eval_set.info.model))
    step, loss = (0, None) if eval_set.name == BASE else progress_of(folder)
    checkpoint = (eval_set.checkpoint or Checkpoint()).model_copy(update={"step": step, "training_loss": loss})
    return eval_set.model_copy(update={"checkpoint": checkpoint})


class Forgetting:
    def __init__(self, evaluator: Evaluator, earlier: list[RunSet]) -> None:
        self._evaluator, self._folder = evaluator, evaluator.context.folder
        self._known = {eval_set.checkpoint.key: eval_set.checkpoint for eval_set in earlier if eval_set.checkpoint}
        self._cases = read_cases(BUILT_IN_SETS["general"], ReadOptions(), Limits()).cases
        self._base_key = ""
        self._base: dict[str, Any] = {}  # its prompts and replies as tokens, and its distributions on them

    def measured(self, eval_set: RunSet) -> RunSet:
        """The base comes before the others. Weights that were measured before are not loaded."""
        info, is_base = eval_set.info, eval_set.name == BASE
        assert info
        case_keys = [case.fingerprint for case in self._cases]
        weights = digest(info.revision, info.precision, info.adapters.get(eval_set.adapter), case_keys)
        if is_base:
            self._base_key, self._base = weights, self._stored_base(weights)
        key = digest(weights, self._base_key)
        checkpoint = self._known.get(key)
        if not checkpoint or (is_base and not self._base):
            greedy = {"adapter": eval_set.adapter, "temperature": 0}
            bare = RunSet(
                name=eval_set.name, model=eval_set.model, endpoint=eval_set.endpoint, parameters=greedy, info=info
            )
            outputs = self._answer_general_set(bare)
            backend = self._evaluator.context.backends.open(eval_set)
            assert isinstance(backend, OpenWeights)
            if is_base:
                self._store_base(backend, greedy, outputs)
            drift = 0.0 if is_base else self._drift(backend, greedy)
            checkpoint = Checkpoint(key=key, general=[output.scores["contains"] for output in outputs], drift=drift)
        self._known[key] = checkpoint
        return with_step(eval_set.model_copy(update={"checkpoint": checkpoint}))

    def _answer_general_set(self, bare: RunSet) -> list[Output]:
        scoring = Scoring.choose(["contains"], self._cases)
        evaluator = replace(self._evaluator, scoring=scoring, repeats=1, keeps_token_ids=bare.name == BASE)
        progress = Progress(total=len(self._cases), unit=f"general prompts for {bare.name}")
        outputs = evaluator.evaluate([bare], self._cases, Recorder(evaluator.context, progress))
        if error := next((output.error for output in outputs if output.error), None):
            raise HandlerError(f"{bare.name} failed on the general set: {error}")
        by_case = {output.case_id: output for output in outputs}
        return [by_case[case.id] for case in self._cases]

    def _store_base(self, backend: OpenWeights, parameters: dict[str, Any], outputs: list[Output]) -> None:
        exchanges = filter(None, (output.token_ids for output in outputs))
        texts = [(prompt + reply, len(prompt)) for prompt, reply in exchanges]
        tokens = backend.distributions(texts, [_LIKELIEST] * len(texts), parameters)
        self._base = {
            "key": self._base_key,
            "tokens": np.concatenate([ids for ids, _ in texts]),
            "lengths": np.array([(len(ids), start) for ids, start in texts]),
            "ids": np.stack([token.ids for token in tokens]).astype(np.int32),
            "logprobs": np.stack([token.logprobs for token in tokens]),
        }
        with explained(self._folder.path):
            np.savez(self._folder.drift_file, **self._base)

    def _stored_base(self, key: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(self._folder.drift_file) as stored:
            return dict(stored) if stored["key"] == key else {}
        return {}

    def _drift(self, backend: OpenWeights, parameters: dict[str, Any]) -> float | None:
        """The mean of KL(base, this set) over the tokens of the base's replies."""
        if not self._base:
            return None
        lengths, starts = self._base["lengths"].T
        sequences = np.split(self._base["tokens"], lengths.cumsum()[:-1])
        texts = [(ids.tolist(), int(start)) for ids, start in zip(sequences, starts, strict=True)]
        try:
            tokens = backend.distributions(
                texts, np.split(self._base["ids"], (lengths - starts).cumsum()[:-1]), parameters
            )
        except RequestError:  # its vocabulary lacks some of the base's tokens
            return None
        base, tuned = _with_rest(self._base["logprobs"]), _with_rest(np.stack([token.logprobs for token in tokens]))
        return max(0.0, float(scipy.special.rel_entr(base, tuned).sum(-1).mean()))


def _with_rest(logprobs: Any) -> Any:
    """Turn logprobs into probabilities, with a column for all other tokens.

    float32 cannot tell a smaller rest from none.
    """
    listed = np.exp(logprobs.astype(float).clip(min=-700))
    return np.column_stack([listed, (1 - listed.sum(-1)).clip(min=1e-6)])
