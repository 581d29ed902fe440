"""Mocks of the hosted APIs, each as strict as its documentation. They stand under the real hosts' names, in httpx."""

import json
from dataclasses import dataclass, field

import httpx
from jsonschema import Draft202012Validator

_OVER_A_SOCKET = httpx.HTTPTransport.handle_request
KEY = "sk-quince"
THINKING = {"none": 0, "low": 40, "medium": 300, "high": 2000}  # tokens
OPENAI_FIELDS = {
    *("model", "messages", "max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "tools"),
    *("logprobs", "top_logprobs", "logit_bias", "presence_penalty", "frequency_penalty"),
    *("response_format", "reasoning_effort"),
}


class Refusal(Exception):
    def __init__(self, status, body):
        self.response = httpx.Response(status, json=body)


def refuse(message, param=None, status=400, code=None):
    raise Refusal(
        status, {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}
    )


@dataclass
class Hosted:
    """`write` gets the last message and gives the answer. The base class is one of OpenAI's reasoning models."""

    write: object
    requests: list = field(default_factory=list)
    statuses: list = field(default_factory=list)
    url = "https://api.openai.com/v1"
    variable = "OPENAI_API_KEY"
    model = "gpt-5"
    effort = "medium"

    def __call__(self, request):
        self.requests.append(request)
        try:
            response = httpx.Response(200, json=self.route(request))
        except Refusal as refusal:
            response = refusal.response
        self.statuses += [response.status_code] if request.method == "POST" else []
        return response

    @property
    def bodies(self):
        return [json.loads(request.content) for request in self.requests if request.method == "POST"]

    def route(self, request):
        route = request.method, request.url.path.removeprefix(httpx.URL(self.url).path.rstrip("/"))
        self.authenticate(request)
        if route == ("GET", "/models"):
            return self.models()
        if route != ("POST", "/chat/completions"):
            refuse("This is a chat model and not supported in this endpoint.", "model", 404)
        body = json.loads(request.content)
        if "messages" not in body:
            refuse("Missing required parameter: 'messages'.", "messages")
        self.check(body)
        return self.complete(body)

    def authenticate(self, request):
        if request.headers.get("authorization") != f"Bearer {KEY}":
            refuse("Incorrect API key provided.", status=401, code="invalid_api_key")

    def models(self):
        return {
            "data": [{"id": name, "owned_by": "system"} for name in [*map("whisper-{}".format, range(99)), self.model]]
        }

    def check_model(self, body):
        if body.get("model") != self.model:
            refuse("The model does not exist.", status=404, code="model_not_found")

    def check(self, body):
        self.check_model(body)
        for name in body.keys() - OPENAI_FIELDS:
            refuse(f"Unknown parameter: '{name}'.", name)
        if "max_tokens" in body:
            refuse("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", "max_tokens")
        if body.get("temperature", 1) != 1:
            refuse("Unsupported value: 'temperature'. Only the default (1) value is supported.", "temperature")
        for name in sorted(body.keys() & {"top_p", "logprobs", "stop", "logit_bias", "presence_penalty"}):
            refuse(f"Unsupported parameter: '{name}' is not supported with this model.", name)
        self.check_limit_and_schema(body)

    def check_limit_and_schema(self, body):
        for name in ("max_tokens", "max_completion_tokens"):
            if body.get(name, 16) < 16:
                refuse(f"Invalid '{name}': integer below minimum value. Expected a value >= 16.", name)
        if schema := self.enforced_schema(body):
            is_closed = schema.get("additionalProperties") is False
            if not is_closed or {*schema.get("required", ())} != {*schema["properties"]}:
                refuse("Invalid schema for response_format 'reply': all fields must be required.", "response_format")

    def enforced_schema(self, body):
        described = body.get("response_format", {}).get("json_schema", {})
        return described.get("strict") and described["schema"]

    def complete(self, body):
        text = self.write(body["messages"][-1]["content"])
        if schema := self.enforced_schema(body):
            text = text[text.index("{") :]
            Draft202012Validator(schema).validate(json.loads(text))
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or 10**6
        thinking = min(self.thinking_tokens(body), limit)
        words = text.split(" ")[: limit - thinking]
        choice = {"index": 0, "message": {"role": "assistant", "content": " ".join(words)}, "logprobs": None}
        choice["finish_reason"] = "stop" if " ".join(words) == text else "length"
        return {"choices": [choice], "usage": self.usage(len(words), thinking)}

    def thinking_tokens(self, body):
        return THINKING[body.get("reasoning_effort", self.effort)]

    def usage(self, shown, thinking):
        counts = {"prompt_tokens": 10, "completion_tokens": shown + thinking, "total_tokens": 10 + shown + thinking}
        return counts | {"completion_tokens_details": {"reasoning_tokens": thinking}}


class Azure(Hosted):
    """A deployment of a model that does not think."""

    url = "https://mine.openai.azure.com/openai/deployments/chat?api-version=2025-04-01-preview"
    variable, model, effort = "AZURE_OPENAI_API_KEY", "chat", "none"

    def authenticate(self, request):
        if request.url.params.get("api-version") != "2025-04-01-preview":
            refuse("Resource not found", status=404)
        if request.headers.get("api-key") != KEY:
            refuse("Access denied due to invalid subscription key.", status=401)

    def models(self):
        refuse("Resource not found", status=404)

    def check(self, body):
        for name in body.keys() - (OPENAI_FIELDS - {"reasoning_effort"}):
            refuse(f"Unrecognized request argument supplied: {name}")
        if body.get("top_logprobs", 0) > 5:
            refuse("Invalid value for 'top_logprobs': must be less than or equal to 5.", "top_logprobs")
        self.check_limit_and_schema(body)


class Anthropic(Hosted):
    """It ignores what it does not have, and has null for counts that it does not keep."""

    url, variable, model = "https://api.anthropic.com/v1/", "ANTHROPIC_API_KEY", "claude-opus"

    def models(self):
        raise Refusal(
            401, {"type": "error", "error": {"type": "authentication_error", "message": "Invalid bearer token"}}
        )

    def check(self, body):
        self.check_model(body)
        if named := sorted(body.keys() & {"temperature", "top_p"}):
            refuse(f"`{named[0]}` is deprecated for this model.")

    def enforced_schema(self, body):
        return None

    def thinking_tokens(self, body):
        return 0

    def usage(self, shown, thinking):
        return super().usage(shown, thinking) | {"completion_tokens_details": None}


class Gemini(Hosted):
    """Its errors come in a list, and its thinking is only in the total."""

    url = "https://generativelanguage.googleapis.com/v1beta/openai/"
    variable, model = "GEMINI_API_KEY", "gemini-flash"

    def check(self, body):
        self.check_model(body)
        known = OPENAI_FIELDS - {"seed", "logprobs", "top_logprobs", "logit_bias", "frequency_penalty"}
        lines = [
            f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.' for name in body.keys() - known
        ]
        if lines:
            raise Refusal(400, [{"error": {"code": 400, "message": "\n".join(lines), "status": "INVALID_ARGUMENT"}}])

    def complete(self, body):
        reply = super().complete(body)
        if not (message := reply["choices"][0]["message"])["content"]:
            del message["content"]
        return reply

    def usage(self, shown, thinking):
        return {"prompt_tokens": 10, "completion_tokens": shown, "total_tokens": 10 + shown + thinking}


class OpenRouter(Hosted):
    """Every fifth request meets a provider's failure, with the status 200. Moderation refuses a single row."""

    url, variable, model, effort = "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", "vendor/model", "low"

    def check(self, body):
        self.check_model(body)
        if "forbidden" in body["messages"][-1]["content"]:
            refuse("This model requires moderation, and your input was flagged.", status=403, code=403)

    def complete(self, body):
        reply = super().complete(body)
        if len(self.requests) % 5 == 0:
            reply["choices"][0] |= {"finish_reason": "error", "message": {"content": "half a"}, "error": {"code": 502}}
        return reply


PROVIDERS = [Hosted, Azure, Anthropic, Gemini, OpenRouter]


def online(monkeypatch, mock):
    """Answer the mock's host, with its key in the usual variable. Nothing else but loopback can be reached."""

    def handle(transport, request):
        if request.url.host == "127.0.0.1":
            return _OVER_A_SOCKET(transport, request)
        assert request.url.host == httpx.URL(mock.url).host
        return mock(request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    monkeypatch.setenv(mock.variable, f"{KEY}\n")
    return mock
