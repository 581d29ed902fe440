"""Output constrained to a regex, a JSON schema or a list of choices, through llguidance."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import llguidance.hf
import torch
from llguidance import LLMatcher

from handler_core.engine.sampling.grammar_cost import check_patterns, compiles_in_time
from handler_core.engine.types import Grammar
from handler_core.errors import LimitError, RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.params import Params, constraints_in

# Fuel bounds most of the work that one mask may take. Terse errors do not quote the text so far.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MASK_SECONDS = 0.5  # of CPU time; an ordinary mask takes a thousandth
_KEPT_GRAMMARS = 32
_TOO_COSTLY = "is too deep or too complex to follow; simplify it"


@dataclass
class Constraint:
    """The position of one reply in its grammar."""

    matcher: LLMatcher
    slow_masks: list[float] = field(default_factory=list)  # of all its copies, so that only the first pays for one
    mask: torch.Tensor | None = None  # what `forbidden` last gave
    # The tokens that must come next, the first one last. llguidance would work all of them out again for each mask.
    forced: list[int] = field(default_factory=list)

    def copy(self) -> "Constraint":
        return Constraint(self.matcher.deep_copy(), self.slow_masks, self.mask, [*self.forced])

    def forced_tokens(self, most: int) -> list[int]:
        """Return the next tokens, as far as the grammar leaves no choice."""
        self.forced = self.forced or self.matcher.compute_ff_tokens()[::-1]
        return self.forced[: -most - 1 : -1]

    def forbidden(self) -> torch.Tensor:
        if self.slow_masks:
            raise LimitError(_TOO_COSTLY, "the constraint")
        if self.mask is not None and (forced := self.forced_tokens(1)):
            self.mask = torch.ones_like(self.mask)
            self.mask[forced] = False
            return self.mask
        started = time.thread_time()
        allowed = self.matcher.compute_logit_bias()
        if (seconds := time.thread_time() - started) > _MASK_SECONDS:
            self.slow_masks.append(seconds)
        self._raise_if_failed()
        self.mask = torch.frombuffer(bytearray(allowed), dtype=torch.uint8) == 0
        return self.mask

    def advance(self, token: int) -> bool:
        """True when the grammar allows nothing more."""
        if self.forced and self.forced.pop() != token:
            self.forced = []
        self.matcher.consume_token(token)
        self._raise_if_failed()
        return self.matcher.is_stopped()

    def _raise_if_failed(self) -> None:
        if self.matcher.is_error():
            raise RequestError(f"the constraint cannot be followed: {self.matcher.get_error()[:200]}")


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._first = lru_cache(_KEPT_GRAMMARS)(self._build)

    def compile(self, params: Params, prompt_ids: list[int]) -> Grammar | None:
        """The grammar that the parameters ask for. Runs on the caller's thread, so a slow one holds up nobody else."""
        given = constraints_in(vars(params))
        if not given:
            return None
        if len(given) > 1:
            raise RequestError(f"cannot be combined with {given[1]}", given[0])
        if not self._vocabulary.tokenizer.is_fast:
            raise RequestError("needs a model with a tokenizer.json", given[0])
        text = params.constraint_prefix
        prefix = b"" if text is None else text.encode() + self._vocabulary.partial_character(prompt_ids)
        try:
            check_patterns(getattr(params, given[0]))
            for source in _sources(params):
                if not compiles_in_time(source):
                    raise LimitError(_TOO_COSTLY)
                if self._first(grammar := Grammar(source, prefix)):
                    return grammar
        except ValueError as error:
            raise (LimitError if isinstance(error, LimitError) else RequestError)(str(error)[:400], given[0]) from None
        raise RequestError("the reply so far does not fit it, so it cannot go on from there", given[0])

    def start(self, grammar: Grammar) -> Constraint:
        first = self._first(grammar)
        assert first
        return first.copy()

    def _build(self, grammar: Grammar) -> Constraint | None:
        """Compile a grammar and consume its prefix. Return None where the prefix does not fit."""
        matcher = LLMatcher(self._tokenizer, grammar.source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            problem = matcher.get_error()
            _, is_regex, cause = problem.partition("\nerror: ")  # the rest is its own grammar, drawn over lines
            raise RequestError(f"is not a valid pattern: {cause.splitlines()[0]}" if is_regex else problem)
        tokens = self._tokenizer.tokenize_bytes(grammar.prefix) if grammar.prefix else []
        if tokens and matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        constraint = Constraint(matcher)
        constraint.forbidden()  # its copies start with what these two work out
        constraint.forced_tokens(1)
        return constraint

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        vocabulary = self._vocabulary
        size = max(vocabulary.size, len(vocabulary.tokenizer))
        return llguidance.hf.from_tokenizer(vocabulary.tokenizer, size, sorted(vocabulary.eos_ids) or None)


def _sources(params: Params) -> Iterator[str]:
    """The best first."""
    if params.regex is not None:
        yield LLMatcher.grammar_from_regex(params.regex)
    elif params.json_schema is not None:
        # With free white space, a small model can fill its whole budget with it. Typed text may need some.
        fixed: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        free: Any = {"whitespace_pattern": r"[ \t\r\n]{1,24}"}
        yield from (LLMatcher.grammar_from_json_schema(params.json_schema, defaults=part) for part in (fixed, free))
    else:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
        yield LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(literals))
