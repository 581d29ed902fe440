"""Finds a model's or an adapter's files, in a folder or on the Hub, and explains why it cannot."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers.utils import cached_file

from handler_core.errors import LoadError
from handler_core.models.fingerprints import model_fingerprint
from handler_core.models.shards import merge_advice

logger = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_BESIDE_TOKENIZER = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
_HUB_SECONDS = 10
_GGUF = (
    "It is a GGUF file, which is llama.cpp's format. Give the folder that it was converted from, "
    "or give the file itself to an eval, which serves it with llama-server."
)


def hub_options(name: str, revision: str | None) -> dict[str, Any]:
    return {"revision": revision, "local_files_only": not Path(name).is_dir() and not _hub_answers()}


def fetch(name: str, revision: str | None, filename: str) -> Path | None:
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(name, filename, **hub_options(name, revision), **quietly)
    return Path(found) if found else None


def find_adapter(source: str, revision: str | None) -> Path | None:
    """The local folder of an adapter, fetched if need be; None when `source` is no adapter."""
    with explained(source):
        if Path(source).is_file() or (source.startswith(("/", ".", "~")) and not Path(source).exists()):
            raise FileNotFoundError(source)
        config = fetch(source, revision, "adapter_config.json")
        if config is None:
            return None
        if not any(fetch(source, revision, name) for name in ("adapter_model.safetensors", "adapter_model.bin")):
            raise LoadError(f"{source} has adapter_config.json but no adapter_model.safetensors.")
        for name in (*TOKENIZER_FILES, *_BESIDE_TOKENIZER):
            fetch(source, revision, name)
    return config.parent


def adapter_folder(source: str) -> Path:
    if folder := find_adapter(source, None):
        return folder
    raise LoadError(f"{source} is not a LoRA adapter: it has no adapter_config.json.")


def check_exists(name: str, revision: str | None) -> None:
    """Raise as loading would for a name that leads nowhere, without reading any weights."""
    if not find_adapter(name, revision):
        with explained(name):
            _folder_of(name, revision)


def version_of(name: str, revision: str | None) -> str:
    """A Hub model's commit, or a folder's fingerprint."""
    if Path(name).is_dir():
        return model_fingerprint(Path(name))
    return _folder_of(name, revision).name


def weights_source(name: str, revision: str | None) -> str:
    """Return what to load the weights from.

    Offline that is the cached folder, since for an id transformers would still ask the Hub for an adapter.
    """
    return str(_folder_of(name, revision)) if hub_options(name, revision)["local_files_only"] else name


def _folder_of(name: str, revision: str | None) -> Path:
    return Path(cached_file(name, "config.json", **hub_options(name, revision)) or "").parent


@cache
def _hub_answers() -> bool:
    """Asked once, since without a network the Hub's client retries each file for minutes before it uses its cache."""
    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=_HUB_SECONDS)
    except Exception:  # its type depends on the client's version
        logger.warning("The Hub cannot be reached, so only what is in its cache can be loaded.")
        return False
    return True


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"Cannot load {name}. {_advice(name, error)}") from error


def _advice(name: str, error: Exception) -> str:
    cause, path = error.__cause__ or error, Path(name)
    lacks_config = not (path / "config.json").exists()
    if lacks_config and ("gguf" in path.name.lower() or (path.is_dir() and any(path.glob("*.gguf")))):
        return _GGUF
    if (
        path.is_dir()
        and not any(path.glob("*.safetensors"))
        and not any(path.glob("checkpoint-*"))
        and (advice := merge_advice(path))
    ):
        return advice
    if path.is_file():
        return "It is a file. Give the folder that holds it and its config.json."
    if lacks_config and any(path.glob("checkpoint-*")):
        return "It is a training folder. Name one of its checkpoints, or compare them with `handler-eval checkpoints`."
    if path.is_dir() and lacks_config:
        return "The folder has neither config.json nor adapter_config.json."
    if isinstance(cause, GatedRepoError):
        return f"It is gated: accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
    if isinstance(cause, RevisionNotFoundError):
        return "It has no such revision: check HANDLER_REVISION."
    if "trust_remote_code" in str(error):
        return "It runs its own Python code. If you trust it, set HANDLER_TRUST_REMOTE_CODE=true."
    if not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        return "It is not a folder on this machine. A Hub id is written OWNER/NAME, with HF_TOKEN for a private one."
    if not path.is_dir() and (isinstance(error, OSError) or "Repo id" in str(error)):
        return (
            "It is not a folder, and the Hub did not serve it. "
            "Check the name and the network; if it is private or gated, set HF_TOKEN."
        )
    return " ".join(str(error).split())[:400]
