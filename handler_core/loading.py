"""From a name or a folder to a model on the right device, with its tokenizer and adapters."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from handler_core import compat
from handler_core.adapters import Adapters, base_model_of
from handler_core.errors import LoadError, RequestError
from handler_core.fingerprints import model_fingerprint
from handler_core.params import Params, clean
from handler_core.settings import Settings, on_zero_gpu

logger = logging.getLogger(__name__)

MODEL_ADAPTER = "default"  # the name of the adapter that was given as the model
_HUB_SECONDS = 10


@dataclass
class Loaded:
    model: Any
    tokenizers: dict[str | None, Any]  # by adapter, since a fine-tune may bring its own chat template
    adapters: Adapters
    revision: str
    base: str = ""  # the full model under an adapter that was given as the model


def load(settings: Settings) -> Loaded:
    if threads := settings.threads or os.environ.get("CPU_CORES"):
        torch.set_num_threads(max(1, int(float(threads))))
    name, revision = settings.model, settings.revision
    folders = {adapter: adapter_folder(source) for adapter, source in settings.adapters.items()}
    default = None
    if folder := _adapter_folder(name, revision):
        if MODEL_ADAPTER in folders:
            raise LoadError(f"The model is an adapter and takes the name '{MODEL_ADAPTER}'; rename the other one.")
        folders, default = {MODEL_ADAPTER: folder, **folders}, MODEL_ADAPTER
        name, revision = (settings.base, settings.base_revision) if settings.base else base_model_of(folder)
        if _adapter_folder(name, revision):
            raise LoadError(f"The base of {settings.model}, {name}, is an adapter too. Name a full model as its base.")
        logger.info("%s is an adapter: applying it once to the weights of %s", settings.model, name)
    elif settings.base:
        raise LoadError(f"{name} is a full model. Only an adapter takes a base (--base).")

    with _explained(name):
        source = _source(name, revision) | {"trust_remote_code": settings.trust_remote_code}
        model = AutoModelForCausalLM.from_pretrained(name, **source, **_placement(settings)).eval()
        tokenizers: dict[str | None, Any] = {None: AutoTokenizer.from_pretrained(name, **source)}
        version = _version(name, revision)
    if tokenizers[None].vocab_size < 8:  # transformers makes an empty tokenizer for a folder that has none
        raise LoadError(f"{name} has no tokenizer. Save it there with tokenizer.save_pretrained().")
    for adapter, folder in folders.items():
        tokenizers[adapter] = _adapter_tokenizer(adapter, folder, tokenizers[None], settings)
    return Loaded(model, tokenizers, Adapters(model, folders, default), version, name if default else "")


def check_exists(name: str, revision: str | None) -> None:
    """Raise as `load` would for a name that leads nowhere, without reading any weights."""
    if not _adapter_folder(name, revision):
        with _explained(name):
            cached_file(name, "config.json", **_source(name, revision))


def model_defaults(model: Any) -> dict[str, Any]:
    """The model's generation config as a layer of parameters. As in transformers, it is greedy unless it says so."""
    stated = model.generation_config.to_diff_dict()
    layer: dict[str, Any] = {"do_sample": bool(stated.get("do_sample"))}
    for name in Params.model_fields.keys() - {"eos_token_id", "forced_eos_token_id", "max_length"}:
        try:
            layer |= clean({name: stated.get(name)})
        except RequestError as error:
            logger.warning("Ignoring a value of the model's generation config. %s", error)
    return layer


def choose_device(requested: str) -> str:
    if requested != "auto":
        return requested
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def choose_dtype(requested: str, device: str) -> torch.dtype:
    if device == "cpu" and requested == "float16":
        logger.warning("float16 is over ten times slower than bfloat16 on a CPU; choosing a faster type")
    elif requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if device == "cpu":
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
    native = device.startswith("cuda") and (on_zero_gpu() or torch.cuda.get_device_capability()[0] >= 8)
    return torch.bfloat16 if native else torch.float16


def _cpu_has_bfloat16() -> bool:
    # oneDNN's own answer is also yes where it only emulates the type, which is slower than float32.
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _placement(settings: Settings) -> dict[str, Any]:
    device = choose_device(settings.device)
    placement: dict[str, Any] = {compat.DTYPE_ARGUMENT: choose_dtype(settings.dtype, device)}
    if device != "cpu" and not on_zero_gpu():  # ZeroGPU's pretend device takes the model only after loading
        placement["device_map"] = "auto" if (settings.device, device) == ("auto", "cuda") else device
    if settings.int8:
        if not importlib.util.find_spec("torchao"):
            raise LoadError('8-bit weights need torchao: pip install ".[int8]"')
        from torchao.quantization import Int8WeightOnlyConfig
        from transformers import TorchAoConfig

        placement["quantization_config"] = TorchAoConfig(Int8WeightOnlyConfig())
    return placement


def _source(name: str, revision: str | None) -> dict[str, Any]:
    return {"revision": revision, "local_files_only": not Path(name).is_dir() and not _hub_answers()}


@cache
def _hub_answers() -> bool:
    """Asked once, since without a network the Hub's client retries each file for minutes before it uses its cache."""
    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=_HUB_SECONDS)
    except Exception:  # its type depends on the client's version
        logger.warning("The Hub cannot be reached, so only what is in its cache can be loaded.")
        return False
    return True


def _adapter_folder(source: str, revision: str | None) -> Path | None:
    """The local folder of an adapter, fetched if need be; None when `source` is no adapter."""

    def fetch(filename: str) -> str | None:
        return cached_file(
            source,
            filename,
            **_source(source, revision),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    with _explained(source):
        config = fetch("adapter_config.json")
        if config is None:
            return None
        if not (fetch("adapter_model.safetensors") or fetch("adapter_model.bin")):
            raise LoadError(f"{source} has adapter_config.json but no adapter_model.safetensors.")
        if not Path(source).is_dir() and fetch("tokenizer_config.json"):
            # Only to fetch the tokenizer's files into the folder.
            AutoTokenizer.from_pretrained(source, **_source(source, revision), trust_remote_code=False)
    return Path(config).parent


def adapter_folder(source: str) -> Path:
    if folder := _adapter_folder(source, None):
        return folder
    raise LoadError(f"{source} is not a LoRA adapter: it has no adapter_config.json.")


def _adapter_tokenizer(name: str, folder: Path, base: Any, settings: Settings) -> Any:
    if not (folder / "tokenizer_config.json").exists():
        return base
    with _explained(str(folder)):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    if tokenizer.get_vocab() != base.get_vocab():
        raise LoadError(
            f"Adapter '{name}' has added tokens, so it cannot share its base's vocabulary. "
            "Merge it with peft's merge_and_unload() and serve the merged model."
        )
    return tokenizer


def _version(name: str, revision: str | None) -> str:
    """A Hub model's commit; for a folder, a digest that changes whenever one of its model files is rewritten."""
    if not Path(name).is_dir():
        return Path(cached_file(name, "config.json", **_source(name, revision)) or "").parent.name
    return model_fingerprint(Path(name))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"Cannot load {name}. {_advice(name, error)}") from error


def _advice(name: str, error: Exception) -> str:
    cause = error.__cause__ or error
    if isinstance(cause, GatedRepoError):
        return f"It is gated: accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
    if isinstance(cause, RevisionNotFoundError):
        return "It has no such revision: check HANDLER_REVISION."
    if "trust_remote_code" in str(error):
        return "It runs its own Python code. If you trust it, set HANDLER_TRUST_REMOTE_CODE=true."
    if not Path(name).is_dir() and (isinstance(error, OSError) or "Repo id" in str(error)):
        return (
            "It is not a folder, and the Hub did not serve it. "
            "Check the name and the network; if it is private or gated, set HF_TOKEN."
        )
    return str(error).strip().partition("\n")[0][:300]
