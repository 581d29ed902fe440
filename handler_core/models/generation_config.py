"""A model's generation config as a layer of our parameters."""

from typing import Any

from handler_core.errors import RequestError
from handler_core.params import Params, clean
from handler_core.settings import Limits

# Token ids, which are read elsewhere, and what cannot change the text. A request's own limit replaces `max_length`.
_NOT_PARAMETERS = {
    *("do_sample", "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length"),
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
}


def model_defaults(model: Any, limits: Limits) -> tuple[dict[str, Any], list[str]]:
    """Return the model's defaults, and a warning for each that is not followed.

    As in transformers, a model is greedy unless it says otherwise.
    """
    stated = model.generation_config.to_diff_dict()
    layer: dict[str, Any] = {"do_sample": bool(stated.get("do_sample"))}
    warnings = []
    for name, value in stated.items():
        if name in _NOT_PARAMETERS or name.startswith("_") or value is None:
            continue
        try:
            if name in Params.model_fields and name != "forced_eos_token_id":
                layer |= clean({name: value})
            elif value or name.endswith("_token_id"):
                raise RequestError("it is not supported", name)
        except RequestError as error:
            warnings.append(f"The model's generation config sets {name}, which is ignored: {error.message}.")
    if layer.get("max_new_tokens", 0) > limits.max_new_tokens:
        layer["max_new_tokens"] = limits.max_new_tokens
        warnings.append(f"The model's max_new_tokens was lowered to the limit of {limits.max_new_tokens:,}.")
    return layer, warnings
