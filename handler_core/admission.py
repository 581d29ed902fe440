"""The limits on a request, and the checks that need the model's vocabulary. All are cheap, and come first."""

import json
from collections.abc import Mapping

from handler_core.engine.runners.hf_generate import check_generate_options
from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.params import CONSTRAINTS, Params
from handler_core.prompts import Chat, Prompt, characters_in
from handler_core.settings import Limits


def check_prompts(prompts: list[Prompt], limits: Limits) -> None:
    limits.enforce("max_batch_items", len(prompts), "inputs")
    limits.enforce("max_prompt_chars", sum(map(characters_in, prompts)), "prompt characters")
    for prompt in prompts:
        if isinstance(prompt, Chat):
            limits.enforce("max_messages", len(prompt.messages), "messages")


def check_raw_parameters(parameters: object, limits: Limits) -> None:
    """Sizes, before validation spends time on each entry."""
    if isinstance(parameters, Mapping):
        for name, value in parameters.items():
            if isinstance(value, list | tuple | dict):
                limits.enforce("max_list_items", len(value), str(name)[:60])
        limits.enforce_depth(parameters, "parameters")
        for name in ("bad_words_ids", "sequence_bias"):  # their entries are lists again
            limits.enforce("max_grammar_chars", len(str(parameters.get(name))), name)


def check_params(params: Params, limits: Limits, vocabulary: Vocabulary) -> None:
    limits.enforce("max_new_tokens", params.max_new_tokens, "max_new_tokens")
    limits.enforce("max_n", params.n, "n")
    limits.enforce("max_beams", params.num_beams, "num_beams")
    stops = params.stop + params.stop_strings
    limits.enforce("max_stop_strings", len(stops), "stop")
    limits.enforce("max_stop_chars", max(map(len, stops), default=0), "stop")
    for name in (*CONSTRAINTS, "avoid"):
        if value := getattr(params, name):
            limits.enforce("max_grammar_chars", len(json.dumps(value, ensure_ascii=False)), name)
            if params.token_healing and name != "avoid":
                raise RequestError(f"cannot be combined with {name}", "token_healing")

    limits.enforce("max_grammar_chars", len(params.constraint_prefix or ""), "constraint_prefix")
    limits.enforce("max_grammar_chars", len(json.dumps(params.chat_template_kwargs)), "chat_template_kwargs")
    for name in ("logit_bias", "suppress_tokens", "eos_token_id", "begin_suppress_tokens"):
        vocabulary.check_ids(getattr(params, name), name)
    vocabulary.check_ids([params.forced_eos_token_id or 0], "forced_eos_token_id")
    vocabulary.check_ids((id for run in params.bad_words_ids for id in run), "bad_words_ids")
    vocabulary.check_ids((id for run, _ in params.sequence_bias for id in run), "sequence_bias")
    check_generate_options(params)
