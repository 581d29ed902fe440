"""On ZeroGPU a GPU exists only inside a call to a decorated function, which runs in a forked process.

So each submission is one such call, and steps the engine itself. Only its own requests share a batch.
"""

import contextvars
import re
import threading
import time
from collections.abc import Iterator
from contextlib import closing

from handler_core.engine.drivers import Submission
from handler_core.engine.engine import Engine
from handler_core.engine.sequence import Recipient
from handler_core.engine.types import Chunk, Request
from handler_core.errors import BusyError, GenerationError, HandlerError, unexpected

# A cautious estimate, not a measurement: too low gets a call killed, too high gets it refused for lack of quota.
_START_SECONDS = 10
_SECONDS_PER_STEP = 0.04
_PROMPT_TOKENS_PER_SECOND = 4000
_MAX_SECONDS = 120
_YIELD_SECONDS = 0.05
_WORTH_RETRYING = re.compile("quota|credits|queue|no GPU", re.IGNORECASE)


class ZeroGpuDriver:
    continuous = False
    health_problem = None  # a worker that fails is replaced

    def __init__(self, engine: Engine) -> None:
        import spaces

        self._engine = engine
        self._running: list[Submission] = []
        engine.model.to("cuda")  # only pretends, and only on the thread that imported `spaces`

        @spaces.GPU(duration=self.seconds_for)
        def generate(requests: list[Request], first_index: int) -> Iterator[list[Chunk]]:
            yield from self._step_through(requests, first_index)

        self._generate = generate

    @property
    def unfinished(self) -> int:
        return sum(submission.size for submission in tuple(self._running))

    def seconds_for(self, requests: list[Request], first_index: int = 0) -> int:
        lengths = sorted(
            (request.params.max_new_tokens for request in requests for _ in range(request.params.n)), reverse=True
        )
        steps = sum(lengths[:: self._engine.scheduler.max_num_seqs]) * len({request.adapter for request in requests})
        prompts = sum(len(request.prompt_ids) for request in requests) / _PROMPT_TOKENS_PER_SECOND
        return min(_MAX_SECONDS, round(_START_SECONDS + steps * _SECONDS_PER_STEP + prompts))

    def submit(self, submission: Submission) -> None:
        self._running.append(submission)
        # The caller's context names the visitor whose quota pays.
        threading.Thread(target=contextvars.copy_context().run, args=(self._relay, submission), daemon=True).start()

    def close(self) -> None:
        for submission in tuple(self._running):
            submission.recipient.cancelled.set()

    def _relay(self, submission: Submission) -> None:
        """Pass on a GPU call's chunks. It needs a thread, since closing the call blocks until its next yield."""
        error: HandlerError = GenerationError("the GPU call ended early")
        try:
            with closing(self._generate(submission.requests, submission.first_index)) as batches:
                for chunks in batches:
                    for chunk in chunks:
                        submission.recipient.emit(chunk)
                    if submission.recipient.cancelled.is_set():
                        break
        except Exception as failure:
            # `spaces` gives its refusals, such as a spent quota, a message for the visitor.
            message = getattr(failure, "message", None) or unexpected(failure).message
            can_wait = _WORTH_RETRYING.search(f"{getattr(failure, 'title', '')} {message}")
            error = (BusyError if can_wait else GenerationError)(f"ZeroGPU: {message}")
        finally:
            self._running.remove(submission)
            submission.fail(error)  # reaches only the replies that have not finished

    def _step_through(self, requests: list[Request], first_index: int) -> Iterator[list[Chunk]]:
        """Runs in the worker. Errors leave as chunks, since an exception would lose its text and cost the worker."""
        engine = self._engine
        engine.abort(GenerationError("left by a call that was closed"))
        chunks: list[Chunk] = []
        Submission(requests, first_index, Recipient(chunks.append)).add_to(engine)
        while engine.unfinished:
            until = time.monotonic() + _YIELD_SECONDS
            while engine.unfinished and time.monotonic() < until:
                engine.step()
            yield chunks[:]
            chunks.clear()
