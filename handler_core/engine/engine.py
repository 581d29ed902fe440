"""One step at a time: schedule, run the model, sample, emit. Not thread-safe: one driver owns an engine."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from handler_core.engine.fairness import assign_turns, priority
from handler_core.engine.runners import hf_generate
from handler_core.engine.runners.batched import BatchedRunner
from handler_core.engine.runners.lockstep import CHUNK_TOKENS, LockstepRunner
from handler_core.engine.runners.selection import choose_runner
from handler_core.engine.sampling.draft_model import DraftModel
from handler_core.engine.sampling.grammar import Grammars
from handler_core.engine.sampling.logprobs import scored_tokens
from handler_core.engine.sampling.sampler import BrokenLogitsError, sample
from handler_core.engine.scheduler import Scheduler, Span
from handler_core.engine.sequence import Recipient, Sequence
from handler_core.engine.types import Request
from handler_core.errors import GenerationError, HandlerError, LoadError, unexpected
from handler_core.models.adapters import Adapter, Adapters
from handler_core.models.vocabulary import Vocabulary
from handler_core.settings import Settings, on_zero_gpu

_LOCKSTEP_TOKENS = 2**15  # of all running sequences together
_UNBOUNDED_CONTEXT = 2**17  # for models that state none, such as Mamba


@dataclass
class Counters:
    steps: int = 0
    batch_size: int = 0
    largest_batch: int = 0
    failed_steps_in_a_row: int = 0


class Engine:
    def __init__(
        self, model: Any, vocabulary: Vocabulary, adapters: Adapters, settings: Settings, weights: str = ""
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.adapters = adapters
        self.grammars = Grammars(vocabulary)
        self.counters = Counters()
        self.runner_choice = choose_runner(model, adapters, settings, weights)
        self.runner = self.runner_choice.runner
        self.context = _context_of(model)
        self._chunk_tokens: int | None = None  # where the model's own cache is known to take a prompt in parts
        if isinstance(self.runner, BatchedRunner):
            capacity = self.runner.kv_cache.capacity
            self.context = min(self.context, capacity)
            self._chunk_tokens = CHUNK_TOKENS
            on_cpu = model.device.type == "cpu" and not on_zero_gpu()
            self.scheduler = Scheduler(
                capacity,
                settings.batch_size,
                settings.step_tokens or (256 if on_cpu else 2048),
                share=settings.prefix_cache,
                speculate=settings.speculation,
                cached_tokens=self.runner_choice.cached_tokens,
            )
        elif isinstance(self.runner, LockstepRunner):  # it cuts a prompt into chunks by itself
            self._chunk_tokens = self.runner.chunk_tokens
            tokens = max(self.context, _LOCKSTEP_TOKENS)
            self.scheduler = Scheduler(tokens, settings.batch_size, tokens, share=False, speculate=False, in_waves=True)
            if self.runner.states:
                self.scheduler.drop_states = self.runner.states.clear
        else:
            self.scheduler = Scheduler(self.context, 1, self.context, share=False, speculate=False)
        self._unbatched: list[list[Sequence]] = []
        self._draft: DraftModel | None = None

    def add_draft_model(self, model: Any, adapters: Adapters, settings: Settings, weights: str) -> None:
        runner = choose_runner(model, adapters, settings, weights).runner
        if not (isinstance(runner, BatchedRunner) and isinstance(self.runner, BatchedRunner)):
            raise LoadError(
                "A draft needs two ordinary transformers. Recurrent and hybrid models cannot take one back."
            )
        self._draft = DraftModel(runner, model, self.vocabulary.size)
        self.scheduler.draft_alone = self._draft.propose

    @property
    def unfinished(self) -> int:
        return len(self.scheduler.sequences) + sum(map(len, tuple(self._unbatched)))

    def add(self, request: Request, first_index: int, recipient: Recipient) -> None:
        samples = [
            Sequence(request, sample, first_index + sample, self.vocabulary, recipient)
            for sample in range(request.params.n)
        ]
        if request.generates and request.params.generate_options():
            assign_turns(samples, chain(*self._unbatched))
            self._unbatched.append(samples)
        else:
            self.scheduler.add(samples)

    @torch.inference_mode()
    def step(self, admit: Callable[[], object] = lambda: None) -> None:
        """Never raises: whatever goes wrong ends the affected sequences with an error.

        A call of `generate` is one long step. Between its tokens, `admit` may add requests, and the batch moves on.
        """
        if self._unbatched:
            samples = min(self._unbatched, key=lambda group: priority(group[0]))
            self._run_unbatched(samples, admit)
            self._unbatched = [group for group in self._unbatched if group is not samples]
        self._step_batch()

    def abort(self, error: HandlerError) -> None:
        for sequence in chain(self.scheduler.sequences, *self._unbatched):
            sequence.fail(error)
        self._unbatched.clear()
        self.scheduler.postprocess()

    def _step_batch(self) -> None:
        self.scheduler.postprocess()
        affected = list(self.scheduler.sequences)
        lone = affected[0] if len(affected) == 1 else None
        started, written = time.perf_counter(), lone.new_count if lone else 0
        try:
            by_adapter: dict[Adapter | None, list[Span]] = defaultdict(list)
            for span in self.scheduler.schedule():
                by_adapter[span.adapter].append(span)
            self._count([span for spans in by_adapter.values() for span in spans])
            kv_is_valid = True
            for adapter, spans in by_adapter.items():
                affected = [
                    sequence
                    for sequence in self.scheduler.running
                    if sequence.slots and sequence.request.adapter == adapter
                ]
                kv_is_valid &= self._sample(spans, self.runner.run(spans, adapter))
                self.counters.failed_steps_in_a_row = 0
            if not kv_is_valid:
                self.scheduler.reset_cache()
        except Exception as error:
            self._recover(error, affected)
        if self._draft and lone:
            self._draft.account(time.perf_counter() - started, max(0, lone.new_count - written) if written else 0)
        self.scheduler.postprocess()

    def _sample(self, spans: list[Span], logits: torch.Tensor) -> bool:
        """Sample each sequence's next token, and one more for each draft token that is accepted.

        Returns False when the logits hold NaN, since the KV cache may then hold it too.
        """
        kv_is_valid, row = True, 0
        pending: list[tuple[Sequence, int, list[int]]] = []
        for span in spans:
            if span.owner and span.owner.score_position is not None:
                kv_is_valid &= self._score(span.owner, logits[row : row + span.scoring_rows])
            pending += [
                (sequence, row + span.scoring_rows, span.draft) for sequence in span.sequences if not sequence.finished
            ]
            row += span.logit_rows
        while pending:
            sequences = [sequence for sequence, _, _ in pending]
            rows = [row for _, row, _ in pending]
            takes_all = rows == [*range(len(logits))]  # as most steps do, which spares a copy of megabytes
            picked = logits if takes_all else logits.index_select(0, torch.tensor(rows, device=logits.device))
            sampled = sample(picked, sequences, self.grammars)
            accepted = []
            for (sequence, row, draft), token in zip(pending, sampled, strict=True):
                if isinstance(token.error, BrokenLogitsError):
                    kv_is_valid = False
                try:
                    if token.error:
                        raise token.error
                    sequence.append(token.id, token.logprob, token.alternatives, token.allowed_logprob)
                except Exception as error:
                    sequence.fail(unexpected(error))
                if draft[:1] == [token.id] and sequence.new_count and not sequence.finished:
                    accepted.append((sequence, row + 1, draft[1:]))
            pending = accepted
        return kv_is_valid

    def _score(self, sequence: Sequence, logits: torch.Tensor) -> bool:
        """Score the next tokens of its prompt. False when the logits hold NaN."""
        assert sequence.score_position is not None
        ids = sequence.request.prompt_ids[sequence.score_position + 1 :][: len(logits)]
        try:
            sequence.add_scored(scored_tokens(logits, ids, sequence))
        except BrokenLogitsError as error:
            sequence.fail(unexpected(error))
        return not sequence.aborted

    def _run_unbatched(self, samples: list[Sequence], admit: Callable[[], object]) -> None:
        first = samples[0]
        if first.is_cancelled:
            return

        resumed = time.perf_counter()

        def give_way() -> None:
            """The batch gets as much time as `generate` has just had, however much longer its passes are."""
            nonlocal resumed
            until = 2 * time.perf_counter() - resumed
            while True:
                admit()
                self._step_batch()
                if not self.scheduler.sequences or time.perf_counter() > until:
                    break
            self.adapters.activate(first.request.adapter)
            resumed = time.perf_counter()

        try:
            self.adapters.activate(first.request.adapter)
            if first.score_position is not None:
                prompt = hf_generate.score(self.model, first, first.request.prompt_ids, first.score_position + 1)
                for sequence in samples:
                    sequence.add_scored(prompt)
            hf_generate.run_generate(self.model, samples, give_way, self._chunk_tokens)
        except Exception as error:
            for sequence in samples:
                sequence.fail(unexpected(error))

    def _recover(self, error: Exception, affected: list[Sequence]) -> None:
        self.scheduler.reset_cache()  # the step left blocks claimed but unwritten
        if not _is_out_of_memory(error):
            self.counters.failed_steps_in_a_row += 1
            failure = unexpected(error)
        elif self.scheduler.shrink():
            return
        else:
            failure = GenerationError("out of memory, even alone; shorten the prompt or lower HANDLER_KV_CACHE_MB")
        for sequence in affected:
            sequence.fail(failure)

    def _count(self, spans: list[Span]) -> None:
        counters = self.counters
        if spans:
            counters.steps += 1
        counters.batch_size = sum(len(span.sequences) or 1 for span in spans)
        counters.largest_batch = max(counters.largest_batch, counters.batch_size)


def _is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception type for it.
    wording = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(words in str(error) for words in wording)


def _context_of(model: Any) -> int:
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return int(context) if context and context > 0 else _UNBOUNDED_CONTEXT
