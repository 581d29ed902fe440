"""An eval on the model in this process, behind any request that someone is waiting for."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from evals.types.outputs import LOWEST_LOGPROB, NOT_GENERATED, Generated, Turn
from evals.types.records import Origin
from evals.types.tasks import Continuation, Task
from handler_core.core import Core
from handler_core.engine.types import Request
from handler_core.errors import BusyError, RequestError
from handler_core.stream import Reply, Stream
from handler_core.turns.messages import ToolCall


class LocalBackend:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.info = core.info
        sources = filter(None, [core.info.model, core.info.base, *core.settings.adapters.values()])
        self.origin = Origin(
            folders={source: str(Path(source).resolve()) for source in sources if Path(source).is_dir()},
            adapters=core.settings.adapters,
            profile=core.profile.model_dump(exclude_defaults=True),
            trust_remote_code=core.settings.trust_remote_code,
        )

    def check(self, parameters: dict[str, Any]) -> None:
        self.core.prepare([0], parameters)

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        waiting = deque(map(_Work, tasks))
        running: dict[int, tuple[_Work, Continuation | None]] = {}
        with self.core.stream([], raises=False) as stream:
            while (waiting or running) and not stop.is_set():
                yield from self._refill(stream, waiting, running)
                for chunk in stream:
                    if chunk.finish:
                        work, continuation = running.pop(chunk.index)
                        work.take(self.core, stream.replies.pop(chunk.index), continuation)
                        if not work.unfinished and (result := work.result()):
                            yield work.task, result
                        elif not work.unfinished:
                            waiting.appendleft(work)
                    if chunk.finish or stop.is_set():
                        break

    def distributions(
        self, texts: Sequence[tuple[list[int], int]], among: Sequence[Any], parameters: dict[str, Any]
    ) -> list[Any]:
        requests = [
            self.core.prepare_distributions(ids, start, parameters, wanted)
            for (ids, start), wanted in zip(texts, among, strict=True)
        ]
        size = self.core.settings.batch_size
        batches = (requests[start : start + size] for start in range(0, len(requests), size))
        return [token for batch in batches for reply in self.core.generate(batch) for token in reply.scored_prompt]

    def forget_prompts(self) -> None:
        while self.core.driver.unfinished:  # the last step is still freeing its slots
            time.sleep(0.001)
        self.core.engine.scheduler.reset_cache()

    def close(self) -> None:
        self.core.driver.close()

    def _refill(
        self, stream: Stream, waiting: deque["_Work"], running: dict[int, Any]
    ) -> Iterator[tuple[Task, Generated]]:
        """Keep a little more than a batch under way, so that the engine never idles and the queue stays short."""
        size = self.core.settings.batch_size
        # On ZeroGPU each refill is one short GPU call, which nothing can join.
        low, high = (size, size + max(1, size // 4)) if self.core.driver.continuous else (0, size)
        if len(running) > low:
            return
        started: list[tuple[_Work, Continuation | None]] = []
        requests: list[Request] = []
        while waiting and len(running) + len(started) < high:
            work = waiting.popleft()
            try:
                wanted = self._next_requests(work)
            except RequestError as error:
                yield work.task, Generated(error=str(error))
                continue
            work.unfinished = len(wanted)
            started += [(work, continuation) for continuation in wanted]
            requests += wanted.values()
        if requests:
            running.update(enumerate(started, stream.add(requests)))

    def _next_requests(self, work: "_Work") -> dict[Continuation | None, Request]:
        """The next turn; with the first, all that is scored after the same prompt, so that they share its KV."""
        task, requests = work.task, dict[Continuation | None, Request]()
        if task.generates:
            parameters = task.parameters | {"logprobs": task.alternatives}
            requests[None] = self.core.prepare(task.prompt_after(work.replies), parameters, background=True)
        for continuation in () if work.replies else task.continuations:
            requests[continuation] = self.core.prepare_scoring(
                task.prompt, continuation.text, task.parameters, ends_turn=continuation.ends_turn
            )
        return requests


@dataclass
class _Work:
    task: Task
    replies: list[Generated] = field(default_factory=list)
    scored: Generated = field(default_factory=lambda: Generated(finish_reason=NOT_GENERATED))
    unfinished: int = 0

    def take(self, core: Core, reply: Reply, continuation: Continuation | None) -> None:
        error = reply.finish.error if reply.finish else None
        if isinstance(error, BusyError):  # a shutdown, or a spent GPU quota: every other task would fail too
            raise error
        self.unfinished -= 1
        if error:
            self.scored = Generated(error=str(error))
        elif continuation is None:
            self.replies.append(_generated(core, reply, self.task))
        else:
            logprob = max(sum(token.logprob or 0 for token in reply.scored_prompt), LOWEST_LOGPROB)
            self.scored.likelihoods[continuation.key] = logprob, len(reply.scored_prompt)
            self.scored.prompt_tokens, self.scored.warnings = reply.request.score_from or 0, [*reply.request.warnings]

    def result(self) -> Generated | None:
        if self.scored.error or not self.task.generates:
            return self.scored
        whole = self.task.result(self.replies)
        return whole and whole.model_copy(update={"likelihoods": self.scored.likelihoods})


def _generated(core: Core, reply: Reply, task: Task) -> Generated:
    logprobs = [(token.text, token.logprob) for token in reply.tokens if token.logprob is not None]
    alternatives = reply.tokens[0].alternatives if reply.tokens else ()
    among_allowed = [(token.text, (token.logprob or 0) - token.allowed_logprob) for token in reply.tokens]
    prefill = [] if isinstance(task.prompt, str) else [(task.prompt.prefill, 0.0)]
    return Generated(
        **reply.summary(),
        turns=[_turn(core, reply, task).with_logprob(logprobs).with_least_sure_field(prefill + among_allowed)],
        token_ids=(reply.request.prompt_ids, reply.ids) if task.keeps_token_ids else None,
        tokens_per_second=reply.tokens_per_second,
        mean_logprob=round(fmean(logprob for _, logprob in logprobs), 4) if logprobs else None,
        confidence=core.confidence(reply, task.prompt),
        first_token={token.text: token.logprob for token in reversed(alternatives)},
    )


def _turn(core: Core, reply: Reply, task: Task) -> Turn:
    request = reply.request
    if isinstance(task.prompt, str) or request.grammar or not core.has_own_marks(request):
        # Under a grammar, the reply is all answer.
        return Turn.parse(reply.text, in_reasoning=request.opens_with_reasoning)
    parts = core.parser(request, task.prompt.tools).feed(reply.as_chunk())
    is_thinking = bool(parts.reasoning or request.starts_in_reasoning) and not (parts.content or parts.calls)
    calls = [ToolCall(type="function", function=call["function"]) for call in parts.calls]
    is_unfinished = is_thinking and reply.finish_reason == "length"
    turn = Turn(answer=parts.content, reasoning=parts.reasoning, tool_calls=calls, is_unfinished=is_unfinished)
    return turn.written_as(reply.text)
