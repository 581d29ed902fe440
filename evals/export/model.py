"""An ordinary model folder, with the recipe in its chat template and none of our code."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evals.backends.dialects import LlamaCppApi, VllmApi
from evals.export.card import edit_json, write_file
from evals.export.carried import CarriedRecipe
from evals.export.chat_templates import jinja_template
from evals.export.contents import ExportSpec
from evals.export.generation_config import save_generation_config
from evals.types.notes import Note
from handler_core.params import Params, constraints_in, group_of

if TYPE_CHECKING:
    from handler_core.encoder import PromptEncoder

_LEAST_CONTEXT = 4096
_LLAMA_FLAGS = {
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "typical_p": "--typical",
    "repetition_penalty": "--repeat-penalty",
    "max_new_tokens": "-n",
}
_LLAMA_SAMPLERS = "penalties;temperature;top_k;top_p;min_p;typ_p"  # in transformers' order
# generation_config.json holds these, and only transformers reads them there.
_READ_ONLY_BY_TRANSFORMERS = ("stop_strings", "min_new_tokens", "no_repeat_ngram_size", "suppress_tokens", "logit_bias")


def write_model(spec: ExportSpec, folder: Path) -> list[Note]:
    carried = CarriedRecipe(spec)
    _, lost, notes = save_model(carried, folder)
    params, context = Params.model_validate(spec.parameters), context_of(spec)
    lost += [name for name in params.changed() if name in _READ_ONLY_BY_TRANSFORMERS or group_of(name) == "generate"]
    duties = carried.duties(lost)
    constraint = {name: spec.parameters[name] for name in constraints_in(spec.parameters)}
    servers = {"vLLM": VllmApi, "llama-server": LlamaCppApi}
    spellings = {
        server: fields for server, api in servers.items() if (fields := api.constraint_fields(dict(constraint)))
    }
    write_file(
        folder / "README.md",
        "model.md.jinja",
        spec,
        spellings=spellings,
        duties=duties,
        context=context,
        flags=llama_flags(spec),
    )
    return [*notes, *notes_on(duties), Note("Its README.md has the command for each server.")]


def llama_flags(spec: ExportSpec, takes: Callable[[str], bool] = lambda name: True) -> list[str]:
    """Return the flags under which llama-server's defaults are the evaluated parameters."""
    params = Params.model_validate({name: value for name, value in spec.parameters.items() if takes(name)})
    context = str(context_of(spec))
    flags = ["--jinja", *(part for name, flag in _LLAMA_FLAGS.items() for part in (flag, str(getattr(params, name))))]
    flags += ["-c", context, "--repeat-last-n", context, "--samplers", _LLAMA_SAMPLERS]
    return flags + [part for stop in params.stop for part in ("-r", stop.replace("\\", "\\\\").replace("\n", "\\n"))]


def save_model(carried: CarriedRecipe, folder: Path) -> tuple["PromptEncoder", list[str], list[Note]]:
    """Save the model. Return the evaluated encoder, the parameters that no file holds, and notes."""
    from evals.export.merging import save_merged  # it imports torch, which takes seconds

    encoder, notes = save_merged(carried.spec, folder)
    template = jinja_template(carried, encoder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
    # Older servers and converters read neither of the places where transformers 5 saves these.
    edit_json(folder / "tokenizer_config.json", lambda config: _for_version_4(config) | {"chat_template": template})
    edit_json(folder / "config.json", _with_older_rope_keys)
    return encoder, save_generation_config(carried.spec, folder), notes


def notes_on(duties: dict[str, Any]) -> list[Note]:
    return (
        [Note(f"A client must send what the folder cannot carry: {'; '.join(duties)}. Its README.md has the values.")]
        if duties
        else []
    )


def context_of(spec: ExportSpec) -> int:
    """Room for twice the longest row with its reply. The model's whole context could take gigabytes."""
    outputs = spec.run.by_set[spec.chosen.name] if spec.run else []
    needed = max((output.prompt_tokens for output in outputs), default=0) + spec.parameters["max_new_tokens"]
    return min(spec.model.context or _LEAST_CONTEXT, max(_LEAST_CONTEXT, 2 ** math.ceil(math.log2(2 * needed))))


def _for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    is_generic = config.get("tokenizer_class") == "TokenizersBackend"
    return config | {"tokenizer_class": "PreTrainedTokenizerFast"} if is_generic else config


def _with_older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    rope = dict(rope.get("full_attention") or rope)
    older = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    return config | older | ({"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {})
