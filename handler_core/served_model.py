"""A loaded model with its adapters, encoders and engine, and what is known of it."""

import hashlib
import json
import logging
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from handler_core.encoder import PromptEncoder
from handler_core.engine.drivers import run_on_temporary_thread
from handler_core.engine.engine import Engine
from handler_core.engine.types import Request
from handler_core.errors import LoadError
from handler_core.models.devices import bytes_held, offload_warnings
from handler_core.models.generation_config import model_defaults
from handler_core.models.info import ModelInfo
from handler_core.models.loading import Loaded, load, quantization_of
from handler_core.models.vocabulary import Vocabulary
from handler_core.params import BASE, merge
from handler_core.profiles import Profile, load_profile
from handler_core.prompts import Chat, Prompt
from handler_core.randomness import OwnRandomness
from handler_core.replies.confidence import answer_logprob
from handler_core.replies.parser import Parser
from handler_core.settings import Settings, on_zero_gpu
from handler_core.stream import Reply
from handler_core.turns.reasoning import split_reasoning

logger = logging.getLogger(__name__)

T = TypeVar("T")
_DRAFT_KV_MB = 512

_QUANTIZATION_LIBRARIES = {
    **{name: ["bitsandbytes"] for name in ("4bit", "bitsandbytes")},
    **{name: ["optimum", "gptqmodel"] for name in ("gptq", "awq")},
    **{name: [name] for name in ("torchao", "compressed-tensors", "hqq")},
    "int8": ["torchao"],  # on a GPU
}


_starting = threading.Lock()  # while transformers builds a model, it changes torch's default dtype and init functions


def _start_up(work: Callable[[], T]) -> T:
    """One at a time, and without drawing from the host program's random numbers."""

    def isolated() -> T:
        with _starting, OwnRandomness(0):
            return work()

    # ZeroGPU's pretend device exists only on this thread, and nothing is computed in this process anyway.
    return isolated() if on_zero_gpu() else run_on_temporary_thread(isolated)


class ServedModel:
    def __init__(self, settings: Settings, loaded: Loaded | None = None) -> None:
        self.settings = settings
        self.profile = load_profile(settings.profile)
        loaded = loaded or _start_up(lambda: load(settings))
        self.adapters = loaded.adapters
        by_tokenizer = {id(tokenizer): tokenizer for tokenizer in loaded.tokenizers.values()}
        encoders = {
            key: PromptEncoder(Vocabulary(tokenizer, loaded.model), settings) for key, tokenizer in by_tokenizer.items()
        }
        self._encoders = {
            name: encoders[id(tokenizer)]
            for name, tokenizer in loaded.tokenizers.items()
            if name or not self.adapters.base_is_changed
        }
        self.vocabulary = self.encoder().vocabulary
        for encoder in self._encoders.values():  # the engine serves all adapters with this one vocabulary
            turn_format = encoder.turn_format
            self.vocabulary.add_ends([*encoder.vocabulary.eos_ids, turn_format.end_of_turn, turn_format.end_of_call])
            self.vocabulary.mark_ids |= turn_format.mark_ids
        self._model_defaults, warnings = model_defaults(loaded.model, settings)
        warnings += [*self.encoder().turn_format.warnings.values(), *offload_warnings(loaded.model)]
        for warning in warnings:
            logger.warning(warning)
        self.engine: Engine = _start_up(
            lambda: Engine(loaded.model, self.vocabulary, loaded.adapters, settings, loaded.files)
        )
        if settings.draft:
            _start_up(partial(self._load_draft, settings.draft))
        self.info = self._described(loaded, warnings)

    @property
    def runner_name(self) -> str:
        return type(self.engine.runner).__name__.removesuffix("Runner").lower()

    @property
    def device(self) -> str:
        return str(self.engine.model.device)

    def defaults(self, profile: Profile) -> dict[str, Any]:
        return merge(profile.fallback_parameters, self._model_defaults, profile.parameters)

    def encoder(self, adapter: str | None = None) -> PromptEncoder:
        chosen = self.adapters.choose(adapter)
        return self._encoders[chosen.name if chosen else None]

    def has_own_marks(self, request: Request) -> bool:
        """Whether the model marks a reply's parts otherwise than with tags in its text, so that only `parser` can."""
        return not self.encoder(request.params.adapter).turn_format.is_tagged

    def parser(self, request: Request, tools: list[Any], *, is_call: bool = False) -> Parser:
        """Splits the reply to a conversation into its reasoning, its answer and its tool calls."""
        return self.encoder(request.params.adapter).turn_format.parser(request, tools, is_call=is_call)

    def confidence(self, reply: Reply, prompt: Prompt) -> float | None:
        """The probability of its answer, among what its constraint allowed. None if it is still reasoning."""
        request, tokens = reply.request, reply.tokens
        if request.grammar:
            reasoning, answer = "", reply.text
        elif isinstance(prompt, Chat) and self.has_own_marks(request):
            parts = self.parser(request, prompt.tools).feed(reply.as_chunk())
            reasoning, answer = parts.reasoning, parts.content
        else:
            split = split_reasoning(reply.text, opened=request.starts_in_reasoning)
            reasoning, answer = split.reasoning, split.answer
        if not tokens or tokens[0].logprob is None or (reasoning and not answer and reply.finish_reason == "length"):
            return None
        logprobs = [(token.text, (token.logprob or 0) - token.allowed_logprob) for token in tokens]
        return min(1.0, math.exp(answer_logprob(logprobs, reasoning, answer)))

    def _load_draft(self, name: str) -> None:
        of_draft: dict[str, Any] = {"model": name, "revision": None, "base": None, "adapters": {}, "cuda_graphs": False}
        settings = self.settings.model_copy(update=of_draft | {"kv_cache_mb": _DRAFT_KV_MB})
        if not settings.speculation:
            raise LoadError("A draft model needs HANDLER_SPECULATION, which is off.")
        draft = load(settings)
        theirs, ours = draft.tokenizers[None].get_vocab(), self.vocabulary.tokenizer.get_vocab()
        if draft.adapters.default or not (theirs.items() <= ours.items() or ours.items() <= theirs.items()):
            raise LoadError(f"A draft must be a full model with the tokenizer of {self.settings.model}. {name} is not.")
        self.engine.add_draft_model(draft.model, draft.adapters, settings, draft.files)

    def _described(self, loaded: Loaded, warnings: list[str]) -> ModelInfo:
        settings = self.settings
        template = json.dumps(self.vocabulary.tokenizer.chat_template).encode()
        quantization = settings.quantization or quantization_of(loaded.model.config)
        has_integer_products = quantization == "int8" and "kernels" in self.engine.runner_choice.fast_paths
        return ModelInfo(
            model=settings.model,
            revision=loaded.revision,
            base=loaded.base,
            dtype=str(self.engine.runner_choice.dtype).removeprefix("torch."),
            quantization=quantization,
            integer_products=has_integer_products,
            exact_outliers=has_integer_products,
            template=hashlib.sha256(template).hexdigest()[:16] if self.encoder().has_template else "",
            context=self.engine.context,
            weight_bytes=sum(map(bytes_held, loaded.model.parameters())),
            adapters={name: adapter.digest for name, adapter in self.adapters.loaded.items()},
            adapter_templates={name: self.encoder(name).has_template for name in self.adapters.loaded},
            turn_formats={name or BASE: encoder.turn_format.departures for name, encoder in self._encoders.items()},
            default_adapter=self.adapters.default,
            defaults=self.defaults(self.profile),
            token_ids={
                "bos_token_id": loaded.model.generation_config.bos_token_id,
                "eos_token_id": sorted(self.vocabulary.eos_ids),
                "pad_token_id": loaded.model.generation_config.pad_token_id,
            },
            model_type=loaded.model.config.model_type,
            libraries=_QUANTIZATION_LIBRARIES.get(quantization, [])
            + ([] if self.vocabulary.tokenizer.is_fast else ["sentencepiece"]),
            warnings=warnings,
        )
