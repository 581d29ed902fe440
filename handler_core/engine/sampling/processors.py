"""Logits processors: steps that change one sequence's logits in place, before temperature and the filters.

They run in the order of this file, which is transformers'. A step's name is what the token view shows as `removed_by`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from handler_core.engine.sequence import Sequence

Processor = Callable[[Tensor, Sequence], None]
Condition = Callable[[Sequence], object]

LOGITS_PROCESSORS: list[tuple[Condition, Processor]] = []


def process_logits(logits: Tensor, sequence: Sequence) -> Iterator[str]:
    """Run each step that applies to the sequence, and yield its name once it is done."""
    for applies, processor in LOGITS_PROCESSORS:
        if applies(sequence):
            processor(logits, sequence)
            yield processor.__name__


def _when(applies: Condition) -> Callable[[Processor], Processor]:
    def register(processor: Processor) -> Processor:
        LOGITS_PROCESSORS.append((applies, processor))
        return processor

    return register


@_when(lambda sequence: sequence.params.logit_bias)
def logit_bias(logits: Tensor, sequence: Sequence) -> None:
    biases = sequence.params.logit_bias
    logits[_index(biases, logits)] += logits.new_tensor(list(biases.values()))


@_when(lambda sequence: sequence.params.repetition_penalty != 1)
def repetition_penalty(logits: Tensor, sequence: Sequence) -> None:
    seen, penalty = _index(set(sequence.ids), logits), sequence.params.repetition_penalty
    scores = logits[seen]
    logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)


@_when(lambda sequence: sequence.params.presence_penalty or sequence.params.frequency_penalty)
def presence_and_frequency_penalty(logits: Tensor, sequence: Sequence) -> None:
    params, counts = sequence.params, Counter(sequence.new_ids)
    uses = logits.new_tensor(list(counts.values()))
    logits[_index(counts, logits)] -= params.presence_penalty + params.frequency_penalty * uses


@_when(lambda sequence: sequence.ngrams)
def no_repeat_ngram_size(logits: Tensor, sequence: Sequence) -> None:
    assert sequence.ngrams
    logits[_index(sequence.ngrams.endings(sequence.ids), logits)] = -math.inf


@_when(lambda sequence: sequence.new_count < sequence.params.min_new_tokens)
def min_new_tokens(logits: Tensor, sequence: Sequence) -> None:
    logits[_index(sequence.eos_ids, logits)] = -math.inf


@_when(lambda sequence: sequence.params.suppress_tokens)
def suppress_tokens(logits: Tensor, sequence: Sequence) -> None:
    logits[_index(sequence.params.suppress_tokens, logits)] = -math.inf


@_when(lambda sequence: sequence.request.healed is not None and sequence.new_count == 0)
def token_healing(logits: Tensor, sequence: Sequence) -> None:
    assert sequence.request.healed is not None
    forbidden = torch.ones_like(logits, dtype=torch.bool)
    forbidden[_index(sequence.vocabulary.extensions(sequence.request.healed), logits)] = False
    logits.masked_fill_(forbidden, -math.inf)


@_when(lambda sequence: sequence.constraint)
def constraint(logits: Tensor, sequence: Sequence) -> None:
    assert sequence.constraint
    logits.masked_fill_(sequence.constraint.forbidden()[: len(logits)].to(logits.device), -math.inf)


@_when(lambda sequence: sequence.avoided)
def avoid(logits: Tensor, sequence: Sequence) -> None:
    assert sequence.avoided
    sequence.avoided.apply(logits)


def _index(ids: Iterable[int], logits: Tensor) -> Tensor:
    return torch.tensor(list(ids), dtype=torch.long, device=logits.device)
