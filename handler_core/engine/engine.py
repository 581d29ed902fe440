"""One step at a time: schedule, run the model, sample, emit. Not thread-safe: one driver owns an engine."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from handler_core.adapters import Adapter, Adapters
from handler_core.engine import direct
from handler_core.engine.grammar import Grammars
from handler_core.engine.messages import Chunk, Request
from handler_core.engine.probe import choose_runner
from handler_core.engine.runners import BatchedRunner
from handler_core.engine.sampling import BrokenLogitsError, sample
from handler_core.engine.scheduler import Scheduler, Span
from handler_core.engine.sequence import Sequence
from handler_core.errors import GenerationError, HandlerError, unexpected
from handler_core.settings import Settings, on_zero_gpu
from handler_core.vocabulary import Vocabulary

_UNBOUNDED_CONTEXT = 2**17  # for models that state none, such as Mamba


@dataclass
class Counters:
    steps: int = 0
    batch_size: int = 0
    largest_batch: int = 0
    failed_steps_in_a_row: int = 0


class Engine:
    def __init__(self, model: Any, vocabulary: Vocabulary, adapters: Adapters, settings: Settings) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.adapters = adapters
        self.grammars = Grammars(vocabulary)
        self.counters = Counters()
        self.choice = choose_runner(model, adapters, settings)
        self.runner = self.choice.runner
        self.context = _context_of(model)
        if isinstance(self.runner, BatchedRunner):
            capacity = self.runner.store.capacity
            self.context = min(self.context, capacity)
            on_cpu = model.device.type == "cpu" and not on_zero_gpu()
            self.scheduler = Scheduler(
                capacity,
                settings.batch_size,
                settings.step_tokens or (256 if on_cpu else 2048),
                share=settings.prefix_cache,
                speculate=settings.speculation and not self.runner.graphs,  # a guess would leave the graph
            )
        else:
            self.scheduler = Scheduler(self.context, 1, self.context, share=False, speculate=False)
        self._direct: list[list[Sequence]] = []

    @property
    def unfinished(self) -> int:
        return len(self.scheduler.line) + sum(map(len, tuple(self._direct)))

    def add(
        self, request: Request, first_index: int, emit: Callable[[Chunk], None], cancelled: threading.Event
    ) -> None:
        samples = [
            Sequence(request, sample, first_index + sample, self.vocabulary, emit, cancelled)
            for sample in range(request.params.n)
        ]
        if request.score_prompt or request.params.generate_options():
            self._direct.append(samples)
        else:
            self.scheduler.add(samples)

    @torch.inference_mode()
    def step(self, admit: Callable[[], object] = lambda: None) -> None:
        """Never raises: whatever goes wrong ends the sequences that it concerns with an error.

        A call of `generate` is one long step. Between its tokens, `admit` may add requests, and the batch moves on.
        """
        if self._direct:
            samples = min(self._direct, key=lambda each: each[0].request.background)
            self._run_direct(samples, admit)
            self._direct = [each for each in self._direct if each is not samples]
        self._step_batch()

    def abort(self, error: HandlerError) -> None:
        for sequence in chain(self.scheduler.line, *self._direct):
            sequence.fail(error)
        self._direct.clear()
        self.scheduler.settle()

    def _step_batch(self) -> None:
        self.scheduler.settle()
        concerned = list(self.scheduler.line)
        try:
            by_adapter: dict[Adapter | None, list[Span]] = defaultdict(list)
            for span in self.scheduler.schedule():
                by_adapter[span.adapter].append(span)
            self._count([span for spans in by_adapter.values() for span in spans])
            trusted = True
            for adapter, spans in by_adapter.items():
                concerned = [each for each in self.scheduler.line if each.slots and each.request.adapter == adapter]
                trusted &= self._advance(spans, self.runner.run(spans, adapter))
                self.counters.failed_steps_in_a_row = 0
            if not trusted:
                self.scheduler.forget()
        except Exception as error:
            self._recover(error, concerned)
        self.scheduler.settle()

    def _advance(self, spans: list[Span], logits: torch.Tensor) -> bool:
        """Sample each sequence's next token, and go on along its guess while that proves right.

        False when the model wrote NaN.
        """
        trusted, row = True, 0
        pending: list[tuple[Sequence, int, list[int]]] = []
        for span in spans:
            pending += [(sequence, row, span.draft) for sequence in span.samplers]
            row += span.logit_rows
        while pending:
            sequences = [sequence for sequence, _, _ in pending]
            rows = torch.tensor([row for _, row, _ in pending], device=logits.device)
            draws = sample(logits.index_select(0, rows), sequences, self.grammars)
            guessed_right = []
            for (sequence, row, draft), draw in zip(pending, draws, strict=True):
                trusted &= not isinstance(draw.error, BrokenLogitsError)
                try:
                    if draw.error:
                        raise draw.error
                    sequence.append(draw.id, draw.logprob, draw.alternatives)
                except Exception as error:
                    sequence.fail(unexpected(error))
                if draft[:1] == [draw.id] and sequence.new_count and not sequence.finished:
                    guessed_right.append((sequence, row + 1, draft[1:]))
            pending = guessed_right
        return trusted

    def _run_direct(self, samples: list[Sequence], admit: Callable[[], object]) -> None:
        first = samples[0]
        if first.cancelled.is_set():
            return

        def between_tokens() -> None:
            admit()
            self._step_batch()
            self.adapters.activate(first.request.adapter)

        try:
            self.adapters.activate(first.request.adapter)
            if first.request.score_prompt:
                prompt = direct.score(self.model, first, first.request.prompt_ids, 0)
                for sequence in samples:
                    sequence.send_prompt(prompt)
            if first.params.generate_options():
                direct.run_generate(self.model, samples, between_tokens)
            else:
                self.scheduler.add(samples)
        except Exception as error:
            for sequence in samples:
                sequence.fail(unexpected(error))

    def _recover(self, error: Exception, concerned: list[Sequence]) -> None:
        self.scheduler.forget()  # the step left blocks claimed but unwritten
        if not _is_out_of_memory(error):
            self.counters.failed_steps_in_a_row += 1
            failure = unexpected(error)
        elif self.scheduler.shrink():
            return
        else:
            failure = GenerationError("out of memory, even alone; shorten the prompt or lower HANDLER_KV_CACHE_MB")
        for sequence in concerned:
            sequence.fail(failure)

    def _count(self, spans: list[Span]) -> None:
        counters = self.counters
        counters.steps += bool(spans)
        counters.batch_size = sum(len(span.samplers) or 1 for span in spans)
        counters.largest_batch = max(counters.largest_batch, counters.batch_size)


def _is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception type for it.
    wording = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(words in str(error) for words in wording)


def _context_of(model: Any) -> int:
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return int(context) if context and context > 0 else _UNBOUNDED_CONTEXT
