"""Output constrained to a regex, a JSON schema or a list of choices, through llguidance."""

import json
from functools import cached_property
from typing import Any

import llguidance
import llguidance.hf
import torch

from handler_core.errors import RequestError
from handler_core.params import CONSTRAINTS, Params
from handler_core.vocabulary import Vocabulary

# Fuel bounds the work that compiling a grammar, or one mask, may take. Terse errors do not quote the text so far.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def compile(self, params: Params) -> str | None:
        """The grammar that the parameters ask for. Runs on the caller's thread, so a slow one holds up nobody else."""
        given = [name for name in CONSTRAINTS if getattr(params, name) not in (None, ())]
        if not given:
            return None
        if len(given) > 1:
            raise RequestError(f"cannot be combined with {given[1]}", given[0])
        try:
            grammar = _source(params)
        except ValueError as error:
            raise RequestError(str(error), given[0]) from None
        if not self._vocabulary.tokenizer.is_fast:
            raise RequestError("needs a model with a tokenizer.json", given[0])
        if problem := llguidance.LLMatcher.validate_grammar(grammar, self._tokenizer, limits=_LIMITS):
            raise RequestError(problem[:400], given[0])
        return grammar

    def start(self, grammar: str) -> "Constraint":
        return Constraint(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        vocabulary = self._vocabulary
        size = max(vocabulary.size, len(vocabulary.tokenizer))
        return llguidance.hf.from_tokenizer(vocabulary.tokenizer, size, sorted(vocabulary.eos_ids) or None)


def _source(params: Params) -> str:
    if params.regex is not None:
        return llguidance.LLMatcher.grammar_from_regex(params.regex)
    if params.json_schema is not None:
        # With free white space, a small model can fill its whole budget with it.
        spacing: Any = {
            "whitespace_flexible": False,
            "item_separator": ", ",
            "key_separator": ": ",
        }
        return llguidance.LLMatcher.grammar_from_json_schema(params.json_schema, defaults=spacing)
    literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
    return llguidance.LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(literals))


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def forbidden(self) -> torch.Tensor:
        allowed = self._matcher.compute_logit_bias()
        self._raise_if_failed()
        return torch.frombuffer(bytearray(allowed), dtype=torch.uint8) == 0

    def advance(self, token: int) -> bool:
        """True when the grammar allows nothing more."""
        self._matcher.consume_token(token)
        self._raise_if_failed()
        return self._matcher.is_stopped()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the constraint cannot be followed: {self._matcher.get_error()[:200]}")
