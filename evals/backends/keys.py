"""Which key a server gets. No key goes to a host that it was not meant for."""

import os
import re
from fnmatch import fnmatch
from typing import NamedTuple

import httpx

from evals.types.options import KEY_VARIABLE
from handler_core.errors import LoadError

_PROVIDER_VARIABLES = {
    "api.openai.com": "OPENAI_API_KEY",
    "*.openai.azure.com": "AZURE_OPENAI_API_KEY",
    "*.cognitiveservices.azure.com": "AZURE_OPENAI_API_KEY",
    "api.anthropic.com": "ANTHROPIC_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
    "router.huggingface.co": "HF_TOKEN",
    "*.endpoints.huggingface.cloud": "HF_TOKEN",
}


class Key(NamedTuple):
    variable: str  # where it was found, or else where it should go
    value: str


def key_for(url: httpx.URL, *, only_host: bool) -> Key:
    """Find a server's key. The variable that names no host serves only a run with one host."""
    own = f"{KEY_VARIABLE}_{re.sub(r'[^A-Z0-9]', '_', url.host.upper())}"
    of_provider = [
        variable
        for hosts, variable in _PROVIDER_VARIABLES.items()
        if url.scheme == "https" and fnmatch(url.host, hosts)
    ]
    variables = [own, *([KEY_VARIABLE] if only_host else []), *of_provider]
    variable = next((name for name in variables if os.environ.get(name, "").strip()), variables[-1])
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise LoadError(f"{variable} holds a line break or another character that no key has.")
    return Key(variable, value)
