"""OpenAI's routes: chat completions, completions, responses and the list of models."""

import time
from functools import partial
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from handler_core.core import Core
from handler_core.errors import HandlerError, LimitError
from handler_core.serving import http
from handler_core.serving.openai_calls import ChatCall, CompletionCall
from handler_core.serving.openai_requests import model_names
from handler_core.serving.openai_responses import ResponsesCall


def openai_routes(core: Core) -> list[Route]:
    started = int(time.time())

    listed = {
        name: {"id": name, "object": "model", "created": started, "owned_by": "handler-lab"}
        for name in model_names(core)
    }

    async def models(_: HttpRequest) -> Response:
        return http.json_response({"object": "list", "data": list(listed.values())})

    async def model(request: HttpRequest) -> Response:
        if request.path_params["id"] not in listed:
            raise http.NotFoundError(f"choose from {', '.join(listed)}", "model")
        return http.json_response(listed[request.path_params["id"]])

    route = partial(http.route, settings=core.settings, shape=_error)
    return [
        route("GET", "/v1/models", models),
        route("GET", "/v1/models/{id:path}", model),
        route("POST", "/v1/responses", http.generating(core, ResponsesCall, _error)),
        route("POST", "/v1/chat/completions", http.generating(core, ChatCall, _error, "[DONE]")),
        route("POST", "/v1/completions", http.generating(core, CompletionCall, _error, "[DONE]")),
    ]


def _error(error: HandlerError) -> dict[str, Any]:
    kind = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    details = {"type": kind.get(error.status, "invalid_request_error"), "param": error.field}
    details["code"] = "context_length_exceeded" if isinstance(error, LimitError) and error.field == "prompt" else None
    return {"error": {"message": str(error), **details}}
