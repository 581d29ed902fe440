"""The endpoints for gradio_client. Gradio checks no types here, so the core does."""

import functools
import tempfile
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool

from evals.analysis import analyze
from evals.reports import as_dict
from evals.runs.plan import Plan, make_plan
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types import Spec
from handler_core.core import Core
from handler_core.engine.types import Token
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts import Chat, Prompt
from handler_core.serving.handler import HandlerCall, returned_or_raised
from handler_core.stream import Reply
from handler_core.turns.messages import valid_text
from playground.eval.jobs import EvalJob, EvalJobs
from playground.eval.run_store import check_quota
from playground.task.answers import answer
from playground.transcript.generation import HEARTBEAT_SECONDS
from playground.widgets import caller

Updates = AsyncGenerator[Any, None]

_UPDATE_SECONDS = 0.05


def add_endpoints(core: Core, jobs: EvalJobs) -> None:
    def chat(messages: list[dict], parameters: dict | None = None) -> Updates:
        """Answer a conversation. Streams the reply so far, and ends with its finish reason, counts and seed."""
        return _generate(core, Chat.parse(messages, limits=core.settings), parameters)

    def complete(prompt: str | list[int], parameters: dict | None = None) -> Updates:
        """Go on from raw text or token ids. Streams like /chat."""
        return _generate(core, prompt if isinstance(prompt, list) else valid_text(prompt, "prompt"), parameters)

    def continue_reply(messages: list[dict], prefill: str = "", parameters: dict | None = None) -> Updates:
        """Go on from the start of the assistant's reply. Streams like /chat; the text is the new part."""
        return _generate(core, Chat.parse(messages, prefill or "", core.settings).continued(), parameters)

    def handler(request: dict | list) -> Updates:
        """What the Inference Endpoints handler answers."""
        return _handle(core, request)

    def task(inputs: str | dict) -> Updates:
        """Answer one input under the app's recipe, as the Task tab does. Ends with the answer and its confidence."""
        return _answer(core, inputs)

    def evaluate(prompts: list | str, sets: dict | None = None, options: dict | None = None) -> Updates:
        """Replay rows, or the text of a prompt file, under named sets. Streams progress, and ends with the results."""
        return _evaluate(core, jobs, prompts, sets, options)

    _add("chat", chat)
    _add("complete", complete)
    _add("continue", continue_reply)
    _add("handler", handler)
    _add("task", task)
    _add("evaluate", evaluate)


def _add(name: str, start: Callable[..., Updates]) -> None:
    @functools.wraps(start)
    async def endpoint(*arguments: Any) -> Updates:
        try:
            async with aclosing(start(*arguments)) as updates:
                async for update in updates:
                    yield update
        except HandlerError as error:  # only the text of Gradio's own error reaches the client
            raise gr.Error(str(error), print_exception=False) from None

    start.__annotations__["return"] = dict | list  # Gradio wants the type of one update
    gr.api(endpoint, api_name=name)


async def _generate(core: Core, prompt: Prompt, parameters: object) -> Updates:
    with core.stream(
        [await run_in_threadpool(core.prepare, core.profile.with_recipe(prompt), parameters)], caller=caller()
    ) as stream:
        async for _ in stream.batches(_UPDATE_SECONDS, HEARTBEAT_SECONDS):
            samples = [_described(reply) for reply in stream.replies.values()]
            yield samples[0] | ({"samples": samples} if len(samples) > 1 else {})


def _described(reply: Reply) -> dict[str, Any]:
    wanted = reply.finish and reply.request.params.logprobs is not None
    return reply.summary() | ({"tokens": [*map(_token_fields, reply.tokens)]} if wanted else {})


def _token_fields(token: Token) -> dict[str, Any]:
    fields = asdict(token)
    del fields["allowed_logprob"]  # only for `confidence`
    for alternative in fields["alternatives"]:
        alternative["chance"] = alternative.pop("sampling_prob")  # its name in the API
    return fields


async def _handle(core: Core, body: object) -> Updates:
    """Yields None while it works, since Gradio can cancel only at a yield."""
    try:
        call = await run_in_threadpool(HandlerCall, core, body)
        with core.stream(call.requests, caller=caller()) as stream:
            async for response in call.wait(stream, HEARTBEAT_SECONDS):
                yield response
    except HandlerError as error:
        yield returned_or_raised(core.profile, error)


async def _answer(core: Core, inputs: object) -> Updates:
    async with aclosing(answer(core, core.profile, inputs)) as answers:
        async for so_far in answers:
            yield so_far.as_json()


async def _evaluate(core: Core, jobs: EvalJobs, prompts: object, sets: object, options: object) -> Updates:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        plan = await run_in_threadpool(_plan, core, Path(scratch), prompts, sets, options)
        folder = RunFolder(Path(scratch, "run"))
        job = EvalJob(folder, functools.partial(check_quota, core.settings, folder.path))
        try:
            await run_in_threadpool(jobs.start, plan, job)
            async for progress in job.follow():
                yield {"done": progress.done, "total": progress.total or plan.size}
        finally:
            job.stop.set()
        job.outcome.result()
        yield {"done": plan.size, "total": plan.size} | await run_in_threadpool(_eval_result, folder)


def _plan(core: Core, scratch: Path, prompts: object, sets: object, options: object) -> Plan:
    if not isinstance(prompts, list):
        (scratch / "prompts").write_text(valid_text(prompts, "prompts"), encoding="utf-8")
    data = prompts if isinstance(prompts, list) else str(scratch / "prompts")
    if not isinstance(options or {}, dict):
        raise RequestError("should be an object of names and values", "options")
    spec = Spec.from_web(data, {"sets": sets} | (options or {}))  # type: ignore[operator]
    return make_plan(spec, core.settings, from_web=True, source="prompts")


def _eval_result(folder: RunFolder) -> dict[str, Any]:
    run = StoredRun(folder)
    outputs = [
        output.model_dump(mode="json", exclude={"key", "case_key", "score_key", "token_ids"}) for output in run.outputs
    ]
    return as_dict(analyze(run)) | {"outputs": outputs}
