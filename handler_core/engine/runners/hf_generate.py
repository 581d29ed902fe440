"""Requests with options that the engine lacks run outside the batch, through transformers' `generate`."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from handler_core import compat
from handler_core.engine.sampling.logprobs import scored_tokens
from handler_core.engine.sequence import Sequence
from handler_core.engine.types import Finish, Token
from handler_core.errors import RequestError
from handler_core.params import CONSTRAINTS, FILTERS, Params
from handler_core.randomness import OwnRandomness

_ENGINE_ONLY = ("presence_penalty", "frequency_penalty", "token_healing", "avoid", *CONSTRAINTS)
_MAX_EXPONENT = 80  # of e, in float32


def check_generate_options(params: Params) -> None:
    options = params.generate_options()
    if not options:
        return
    if clash := next((name for name in _ENGINE_ONLY if name in params.changed()), None):
        raise RequestError(f"cannot be combined with {next(iter(options))}", clash)
    if decay := params.exponential_decay_length_penalty:
        start, factor = decay
        if (
            params.ignore_eos
            or abs(start) > 2**31
            or not 0 < factor <= 100
            or min(params.min_new_tokens - start, 2**31) * math.log(factor) > _MAX_EXPONENT
        ):
            raise RequestError("overflows, or has no end token to favour", "exponential_decay_length_penalty")
    if 1 < params.num_beams < params.n:
        raise RequestError("cannot be more than num_beams", "n")
    if missing := next((name for name in options if not hasattr(GenerationConfig(), name)), None):
        raise RequestError("needs a newer transformers", missing)


def run_generate(model: Any, sequences: list[Sequence], give_way: Callable[[], None], chunk_tokens: int | None) -> None:
    """Finish the samples of one request. Their tokens then take the usual way to text.

    `give_way` is called after every pass. `chunk_tokens` is given where the model can take a prompt in parts.
    """
    first = sequences[0]
    beams = first.params.num_beams
    for group in [sequences] if beams > 1 else [[sequence] for sequence in sequences]:
        prompt = torch.tensor([first.request.prompt_ids], device=model.device)
        cache = _prefilled(model, first, prompt, give_way, chunk_tokens) if chunk_tokens else {}
        if first.is_cancelled or first.aborted:
            return
        with _without_own_defaults(model), _numeric_failures_explained(), OwnRandomness(group[0].seed):
            outputs = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                stopping_criteria=StoppingCriteriaList([_StopCriteria(first, give_way)]),
                **cache,
                **_arguments(first, len(group)),
            )
        if first.is_cancelled or first.aborted:
            return
        for sequence, ids in zip(group, outputs.tolist(), strict=True):
            _replay(model, sequence, ids)


def _prefilled(
    model: Any, sequence: Sequence, prompt: Any, give_way: Callable[[], None], chunk_tokens: int
) -> dict[str, Any]:
    """The cache of all but the last token, for each beam. `generate` would compute it once a beam, in one long pass."""
    cache: dict[str, Any] = {}
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in compat.forward_arguments(model) else {}
    for chunk in prompt[:, :-1].split(chunk_tokens, 1) if prompt.shape[1] > 1 else ():
        if not sequence.is_cancelled:
            cache = compat.cache_of(model(input_ids=chunk, use_cache=True, **cache, **last_only))
            give_way()
    for stored in cache.values():
        stored.reorder_cache(prompt.new_zeros(sequence.params.num_beams))
    return cache


@contextmanager
def _without_own_defaults(model: Any) -> Iterator[None]:
    """The request's parameters hold the model's already, and `generate` would put back what a request turned off."""
    original, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = original


@contextmanager
def _numeric_failures_explained() -> Iterator[None]:
    try:
        yield
    except (OverflowError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("probability tensor|multinomial|overflow", str(error)):
            raise
        raise RequestError("the parameters together overflow, or rule out every token") from None


def score(model: Any, sequence: Sequence, ids: list[int], start: int) -> list[Token]:
    """The tokens from `start` on, with the logprobs of a plain forward pass."""
    logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0]
    return scored_tokens(logits[start - 1 :], ids[start:], sequence)


def _replay(model: Any, sequence: Sequence, ids: list[int]) -> None:
    start = len(sequence.ids)
    scored = sequence.params.logprobs is not None
    for token in score(model, sequence, ids, start) if scored else [Token(id, "") for id in ids[start:]]:
        if not sequence.finished:
            sequence.append(token.id, token.logprob, token.alternatives)
    sequence.finish(Finish("length"))


def _arguments(sequence: Sequence, count: int) -> dict[str, Any]:
    params = sequence.params
    arguments = params.model_dump(
        mode="json",
        include={"max_new_tokens", "min_new_tokens", "num_beams", "repetition_penalty", "no_repeat_ngram_size"},
    )
    if not params.greedy:
        arguments |= params.model_dump(include={"temperature", *FILTERS})
    arguments |= params.generate_options()
    if params.suppress_tokens:
        arguments["suppress_tokens"] = list(params.suppress_tokens)
    if biases := dict([*params.sequence_bias, *(((id,), bias) for id, bias in params.logit_bias.items())]):
        arguments["sequence_bias"] = biases
    ends = sorted(sequence.eos_ids)
    return arguments | {
        "do_sample": not params.greedy,
        "num_return_sequences": count,
        "eos_token_id": None if params.ignore_eos else ends or None,
        "pad_token_id": ends[0] if ends else 0,
        "return_dict_in_generate": False,
    }


class _StopCriteria(StoppingCriteria):
    def __init__(self, sequence: Sequence, give_way: Callable[[], None]) -> None:
        self._sequence = sequence
        self._give_way = give_way

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._give_way()
        sequence = self._sequence
        stops = sequence.params.stop + sequence.params.stop_strings
        done = [sequence.is_cancelled or sequence.aborted] * len(input_ids)
        if stops and not done[0]:
            longest = max(len(stop.encode()) for stop in stops)  # a token holds at least one byte
            start = max(len(sequence.request.prompt_ids), input_ids.shape[1] - longest - 1)
            texts = map(sequence.vocabulary.decode, input_ids[:, start:].tolist())
            done = [any(stop in text for stop in stops) for text in texts]
        return torch.tensor(done, device=input_ids.device)
