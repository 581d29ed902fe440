"""A step's request as code that gives the same reply."""

import json
import shlex
from pprint import pformat
from typing import Any

from handler_core.core import Core
from handler_core.prompts import Chat
from playground.transcript.turns import Step

_KEY = 'os.environ["HANDLER_API_KEY"]'


def snippets(core: Core, step: Step, url: str) -> dict[str, str]:
    locked = core.settings.api_key is not None
    route, arguments, extras = _openai_request(core, step)
    has_tools = "tools" in arguments  # which only OpenAI's API takes
    return {
        **({} if has_tools else {"gradio_client": _gradio_client(step, url, locked)}),
        "curl": _curl(f"{url}/v1/{route}", arguments | extras, locked),
        "openai": _openai(f"{url}/v1", route, arguments | {"extra_body": extras}, locked),
    }


def _gradio_client(step: Step, url: str, locked: bool) -> str:
    prompt = step.prompt
    arguments: dict[str, Any] = {"messages": prompt.messages} if isinstance(prompt, Chat) else {"prompt": prompt}
    name = "/chat" if isinstance(prompt, Chat) else "/complete"
    if isinstance(prompt, Chat) and prompt.prefill:
        name, arguments["prefill"] = "/continue", prompt.prefill
    call = _call("client.predict", arguments | {"parameters": step.parameters, "api_name": name})
    client = f'Client({url!r}, auth=("user", {_KEY}))' if locked else f"Client({url!r})"
    return _script("from gradio_client import Client", client, call, 'reply["text"]', locked)


def _openai_request(core: Core, step: Step) -> tuple[str, dict[str, Any], dict[str, Any]]:
    prompt, extras = step.prompt, {name: value for name, value in step.parameters.items() if name != "logprobs"}
    arguments = {"model": core.info.model, "max_tokens": extras.pop("max_new_tokens")}
    arguments |= {name: extras.pop(name) for name in ("temperature", "top_p", "seed", "stop") if name in extras}
    if not isinstance(prompt, Chat):
        return "completions", arguments | {"prompt": prompt}, extras
    if prompt.tools:
        arguments["tools"] = prompt.tools
    continued = {"continue_final_message": True} if prompt.prefill else {}
    return "chat/completions", arguments | {"messages": prompt.with_prefill_as_message()}, extras | continued


def _curl(url: str, body: dict[str, Any], locked: bool) -> str:
    key = ['-H "Authorization: Bearer $HANDLER_API_KEY"'] if locked else []
    data = shlex.quote(json.dumps(body, ensure_ascii=False))
    return " \\\n  ".join([f"curl {shlex.quote(url)}", "-H 'Content-Type: application/json'", *key, f"-d {data}"])


def _openai(url: str, route: str, arguments: dict[str, Any], locked: bool) -> str:
    call = _call(
        f"client.{route.replace('/', '.')}.create", {name: value for name, value in arguments.items() if value != {}}
    )
    text = "text" if route == "completions" else "message.content"
    client = f"OpenAI(base_url={url!r}, api_key={_KEY if locked else repr('none')})"
    return _script("from openai import OpenAI", client, call, f"reply.choices[0].{text}", locked)


def _script(imports: str, client: str, call: str, text: str, locked: bool) -> str:
    if locked:
        imports = f"import os\n{imports}"
    return f"{imports}\n\nclient = {client}\nreply = {call}\nprint({text})"


def _call(function: str, arguments: dict[str, Any]) -> str:
    lines = []
    for name, value in arguments.items():
        literal = pformat(value, width=90, compact=True, sort_dicts=False).replace("\n", "\n" + " " * (len(name) + 5))
        lines.append(f"    {name}={literal},\n")
    return f"{function}(\n{''.join(lines)})"
