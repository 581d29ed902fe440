"""`/health` and `/metrics`. They need no key, so they hold numbers and nothing else."""

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from handler_core.core import Core
from handler_core.serving.http import json_response
from handler_core.stream import Reply

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


def monitoring_routes(core: Core) -> list[Route]:
    registry = _registry(core)

    async def health(_: HttpRequest) -> Response:
        problem = core.driver.health_problem
        return json_response({"status": problem or "ok", "queue": core.driver.unfinished}, 503 if problem else 200)

    async def metrics(_: HttpRequest) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return [Route("/health", health), Route("/metrics", metrics)]


def _registry(core: Core) -> CollectorRegistry:
    registry, engine = CollectorRegistry(), core.engine
    gauges = {
        "queue": ("Replies waiting or running.", lambda: core.driver.unfinished),
        "batch_size": (
            "Sequences in the current step.",
            lambda: engine.counters.batch_size if engine.unfinished else 0,
        ),
        "largest_batch": ("Sequences in the largest step so far.", lambda: engine.counters.largest_batch),
        "kv_used_tokens": ("Tokens of the KV pool in use.", lambda: engine.scheduler.pool.used),
        "kv_capacity_tokens": ("Tokens that the KV pool holds.", lambda: engine.scheduler.pool.capacity),
    }
    for name, (meaning, read) in gauges.items():
        Gauge(f"handler_{name}", meaning, registry=registry).set_function(read)
    replies = Counter("handler_replies", "Replies, by how they ended.", ["finish_reason"], registry=registry)
    tokens = Counter(
        "handler_tokens", "Prompt tokens, those found in the cache, and new ones.", ["kind"], registry=registry
    )
    first = Histogram("handler_first_token_seconds", "Time to the first token.", buckets=_SECONDS, registry=registry)
    whole = Histogram("handler_reply_seconds", "Time to the last token.", buckets=_SECONDS, registry=registry)

    def count(reply: Reply) -> None:
        summary = reply.summary()
        replies.labels(reply.finish_reason or "cancelled").inc()
        for kind in ("prompt", "cached", "new"):
            tokens.labels(kind).inc(summary[f"{kind}_tokens"])
        if reply.first_token_seconds is not None:
            first.observe(reply.first_token_seconds)
        if reply.finish:
            whole.observe(reply.seconds)

    core.on_finish.append(count)
    return registry
