"""Finds out what kind of server stands behind a URL, and which of its models is meant."""

from evals.backends.apis import OpenAiApi
from evals.backends.dialects import AnthropicApi, HandlerLabApi, LlamaCppApi, VllmApi
from evals.backends.http import Connection
from evals.backends.ollama import OllamaApi
from evals.backends.tgi import HandlerApi, TgiApi
from handler_core.errors import LoadError
from handler_core.wording import Hint, list_names

Api = OpenAiApi | HandlerApi | TgiApi

_BY_OWNER = {"handler-lab": HandlerLabApi, "vllm": VllmApi, "llamacpp": LlamaCppApi}
_BY_HOST = {"api.anthropic.com": AnthropicApi}
_NAME_ONE = Hint("Name one", "model")


def choose_api(connection: Connection, model: str | None) -> Api:
    listing = connection.probe("models")
    entries = listing.get("data") if isinstance(listing, dict) else None
    owners = {
        str(entry["id"]): str(entry.get("owned_by"))
        for entry in entries or ()
        if isinstance(entry, dict) and "id" in entry
    }
    kind = _BY_HOST.get(connection.address.host) or _BY_OWNER.get(next(iter(owners.values()), ""))
    if not kind and (api := _tgi(connection, model) or _ollama(connection, model, owners)):
        return api
    if not (kind or owners or _has_chat_route(connection, model)):
        return HandlerApi(connection)
    kind = kind or OpenAiApi
    # Such a server has one model, and lists its adapters after it.
    listed = [*owners][:1] if kind in (HandlerLabApi, VllmApi) else [*owners]
    return kind(connection, model or _only_model(connection, listed), [*owners])


def _has_chat_route(connection: Connection, model: str | None) -> bool:
    """Tell OpenAI's API from a handler, which has no routes below its URL and needs no model's name."""
    if connection.base.endswith("/v1"):
        return True
    may_have = model or connection.address.path.strip("/")
    return bool(may_have) and connection.status_of("POST", "chat/completions") in (400, 401, 422)


def _only_model(connection: Connection, listed: list[str]) -> str:
    if deployment := connection.base.partition("/deployments/")[2]:  # Azure names it in the URL
        return deployment
    if len(listed) == 1:
        return listed[0]
    if listed:
        raise LoadError(f"{connection.url} has {len(listed):,} models: {list_names(listed)}.", hint=_NAME_ONE)
    needs_key = connection.status_of("GET", "models") in (401, 403)
    advice = f" It may need a key in {connection.key.variable}." if needs_key else ""
    raise LoadError(f"{connection.url} does not list its models.{advice}", hint=_NAME_ONE)


def _tgi(connection: Connection, model: str | None) -> TgiApi | None:
    info = connection.probe("/info")
    if not (isinstance(info, dict) and "model_id" in info) or info.get("router") == "handler-lab":
        return None
    if model not in (None, "tgi", info["model_id"]):
        raise LoadError(f"This TGI serves {info['model_id']}. Name an adapter in a set, as adapter={model}.")
    return TgiApi(connection, info["model_id"])


def _ollama(connection: Connection, model: str | None, owners: dict[str, str]) -> OllamaApi | None:
    version = connection.probe("/api/version") if all(":" in name for name in owners) else None  # all its have tags
    if not (isinstance(version, dict) and "version" in version):
        return None
    entries = (connection.probe("/api/tags") or {}).get("models", ())
    digests = {entry["name"]: entry.get("digest", "") for entry in entries}
    named = [name for name in digests if not model or name in (model, f"{model}:latest")]
    if len(named) != 1:
        raise LoadError(f"This Ollama has the models {list_names(digests)}.", hint=_NAME_ONE)
    return OllamaApi(connection, model or named[0], digests[named[0]])
