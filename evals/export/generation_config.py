"""The chosen parameters as transformers' `generation_config.json`."""

import json
from pathlib import Path
from typing import Any

from evals.export.card import write_file
from evals.export.contents import ExportSpec
from evals.types.notes import Note
from handler_core.params import BASE, FILTERS, Params, group_of

_SAMPLING = ("temperature", *FILTERS)
_ALL_TOKENS = 1_000_000  # more than any vocabulary
_SAME_NAME = (
    *_SAMPLING,
    *("max_new_tokens", "min_new_tokens", "max_length", "repetition_penalty", "no_repeat_ngram_size"),
    *("suppress_tokens", "stop_strings"),
)


def write_generation_config(spec: ExportSpec, folder: Path) -> list[Note]:
    lost = [*(f"the {name}" for name in spec.prompt_parts), *save_generation_config(spec, folder)]
    write_file(folder / "README.md", "generation-config.md.jinja", spec)
    return [Note(f"generation_config.json cannot express: {', '.join(lost)}.")] if lost else []


def save_generation_config(spec: ExportSpec, folder: Path) -> list[str]:
    """Write generation_config.json, and return the parameters that it cannot express."""
    params = Params.model_validate(spec.parameters)
    values = dict(spec.parameters)
    # The file replaces the model's own, so it must hold the token ids too.
    config: dict[str, Any] = spec.model.token_ids | {"do_sample": not params.greedy}
    config["eos_token_id"] = sorted({*config.get("eos_token_id", ()), *values.pop("eos_token_id", ())})
    if biases := values.pop("logit_bias", None):
        values["sequence_bias"] = [
            *values.get("sequence_bias", ()),
            *([[int(id)], bias] for id, bias in biases.items()),
        ]
    for name, value in values.items():
        if _is_expressible(name) and not (params.greedy and name in _SAMPLING) and value != []:
            config[name] = value
    if config.get("top_k") == 0:  # SGLang refuses 0, transformers refuses -1, and without one it takes 50
        config["top_k"] = _ALL_TOKENS
    if params.greedy:  # vLLM ignores do_sample
        config["temperature"] = 0.0
    text = json.dumps({name: value for name, value in config.items() if value is not None}, indent=2)
    (folder / "generation_config.json").write_text(text + "\n", encoding="utf-8")
    return inexpressible(spec)


def inexpressible(spec: ExportSpec) -> list[str]:
    changed = Params.model_validate(spec.parameters).changed()
    names = (name for name, value in spec.parameters.items() if name in changed and value != BASE)
    return [name for name in names if not _is_expressible(name) and name not in ("eos_token_id", "logit_bias")]


def _is_expressible(name: str) -> bool:
    return name in _SAME_NAME or group_of(name) == "generate"
