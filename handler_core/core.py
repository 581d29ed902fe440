"""A loaded model and its engine. Every caller uses `prepare`, then reads a `Stream`."""

import hashlib
import json
import logging
import math
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from handler_core.admission import check_params, check_prompts, check_raw_parameters
from handler_core.engine.drivers import Driver, Submission, ThreadDriver, run_on_temporary_thread
from handler_core.engine.engine import Engine
from handler_core.engine.sampling.ngrams import Ngrams
from handler_core.engine.types import Request
from handler_core.engine.zerogpu import ZeroGpuDriver
from handler_core.errors import BusyError, LimitError, LoadError, RequestError
from handler_core.models.devices import bytes_held
from handler_core.models.generation_config import model_defaults
from handler_core.models.info import ModelInfo
from handler_core.models.loading import Loaded, load, quantization_of
from handler_core.models.vocabulary import Vocabulary
from handler_core.params import BASE, Params, clean, merge, resolve
from handler_core.profiles import Profile, load_profile
from handler_core.prompts import Chat, Prompt
from handler_core.prompts.encoder import PromptEncoder
from handler_core.randomness import OwnRandomness
from handler_core.replies.confidence import answer_logprob
from handler_core.replies.parser import Parser
from handler_core.replies.reasoning import split_reasoning
from handler_core.settings import Settings, on_zero_gpu
from handler_core.stream import Reply, Stream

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


class Core:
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
        warnings += self.encoder().turn_format.warnings.values()
        for warning in warnings:
            logger.warning(warning)
        self.engine: Engine = _start_up(
            lambda: Engine(loaded.model, self.vocabulary, loaded.adapters, settings, loaded.files)
        )
        if settings.draft:
            _start_up(partial(self._load_draft, settings.draft))
        self.driver: Driver = ZeroGpuDriver(self.engine) if on_zero_gpu() else ThreadDriver(self.engine)
        self.on_finish: list[Callable[[Reply], None]] = []
        self._admitting = threading.Lock()
        self._callers_streams: WeakSet[Stream] = WeakSet()
        template = json.dumps(self.vocabulary.tokenizer.chat_template).encode()
        quantization = settings.quantization or quantization_of(loaded.model.config)
        self.info = ModelInfo(
            model=settings.model,
            revision=loaded.revision,
            base=loaded.base,
            dtype=str(self.engine.runner_choice.dtype).removeprefix("torch."),
            quantization=quantization,
            integer_products=quantization == "int8" and "kernels" in self.engine.runner_choice.fast_paths,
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

    def prepare(self, prompt: Prompt, parameters: object = None, **options: bool) -> Request:
        return self.prepare_all([(prompt, parameters)], **options)[0]

    def prepare_all(self, items: Sequence[tuple[Prompt, object]], **options: bool) -> list[Request]:
        """Validate, enforce the limits and tokenize, on the caller's thread. The cheap checks of all items go first."""
        check_prompts([prompt for prompt, _ in items], self.settings)
        distinct = {id(parameters): parameters for _, parameters in items}  # a batch shares one object
        by_id = {key: self._resolve(parameters) for key, parameters in distinct.items()}
        resolved = [by_id[id(parameters)] for _, parameters in items]
        self.settings.enforce("max_batch_items", sum(params.n for params in resolved), "inputs times n")
        return [self._request(prompt, params, **options) for (prompt, _), params in zip(items, resolved, strict=True)]

    def prepare_scoring(self, prompt: str | Chat, text: str, parameters: object, *, ends_turn: bool) -> Request:
        """A background request for the logprobs of `text` after the prompt. Sampling parameters do not count."""
        check_prompts([prompt], self.settings)
        params = self._resolve(parameters)
        (ids, warnings, _), start = self.encoder(params.adapter).encode_continuation(
            prompt, text, params.chat_template_kwargs, ends_turn=ends_turn
        )
        self.settings.enforce("max_prompt_tokens", len(ids), "prompt tokens")
        self.settings.enforce("max_scored_tokens", len(ids) - start, "scored tokens")
        if len(ids) > self.engine.context:
            raise LimitError(
                f"with its answer, {len(ids):,} tokens exceed the context of {self.engine.context:,}", "prompt"
            )
        if start >= len(ids):
            raise RequestError("has no token to score", "the reference")
        adapter = self.adapters.choose(params.adapter, params.adapter_scale)
        return Request(
            ids, Params(), 0, adapter, score_from=start, generates=False, background=True, warnings=tuple(warnings)
        )

    def prepare_distributions(self, ids: list[int], start: int, parameters: object, among: int | Any) -> Request:
        """A background request for the distribution of each token from `start` on. See `Request.distributions`."""
        params = self._resolve(parameters)
        adapter = self.adapters.choose(params.adapter, params.adapter_scale)
        self.vocabulary.check_ids(ids if isinstance(among, int) else [*ids, int(among.max())], "the base's tokens")
        return Request(
            ids, Params(), 0, adapter, score_from=start, distributions=among, generates=False, background=True
        )

    def stream(self, requests: list[Request], *, raises: bool = True, caller: str = "") -> Stream:
        """Start the requests. Unless `raises` is off, reading the stream raises the first error of any reply.

        Requests that name one `caller` share that caller's part of the seats and of the queue.
        """
        stream = Stream(self._admit, self._report, raises=raises, caller=caller)
        if caller:
            with self._admitting:
                self._callers_streams.add(stream)
        if requests:
            stream.add(requests)
        return stream

    def generate(self, requests: list[Request]) -> list[Reply]:
        with self.stream(requests) as stream:
            for _ in stream:
                pass
        return list(stream.replies.values())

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

    def _resolve(self, parameters: object) -> Params:
        check_raw_parameters(parameters, self.settings)
        layer = clean(parameters)
        # As in transformers, a max_length given alone takes the place of the default max_new_tokens.
        if "max_length" in layer:
            layer.setdefault("max_new_tokens", min(layer["max_length"], self.settings.max_new_tokens))
        params = resolve(self.info.defaults, layer)
        check_params(params, self.settings, self.vocabulary)
        return params

    def _request(
        self,
        prompt: Prompt,
        params: Params,
        *,
        background: bool = False,
        score_prompt: bool = False,
        keep_end: bool = False,
    ) -> Request:
        encoder = self.encoder(params.adapter)
        ids, warnings, reply_start = encoder.encode(
            prompt, params.chat_template_kwargs, is_constrained=params.is_constrained
        )
        context = min(self.engine.context, params.max_length or self.engine.context)
        keep = params.truncate or len(ids)
        if keep_end:
            keep = min(keep, self.settings.max_prompt_tokens, max(context // 2, context - params.max_new_tokens))
        if dropped := max(0, len(ids) - keep):
            start = self.vocabulary.start_ids
            start = start if ids[: len(start)] == start and keep > len(start) else []
            ids = start + ids[len(start) + dropped :]
            warnings.append(f"The first {dropped} tokens of the prompt were dropped.")
        self.settings.enforce("max_scored_tokens" if score_prompt else "max_prompt_tokens", len(ids), "prompt tokens")
        if len(ids) >= context:
            raise LimitError(f"its {len(ids):,} tokens leave no room in the context of {context:,}", "prompt")
        if params.max_new_tokens > (room := context - len(ids)):
            warnings.append(f"The context leaves room for only {room} new tokens.")
            params = params.model_copy(update={"max_new_tokens": room})

        starts_reply = isinstance(prompt, Chat) and not prompt.prefill
        heals = params.token_healing and not starts_reply and len(ids) > 1 and bool(self.vocabulary.extensions(ids[-1]))
        prompt_ids = ids[:-1] if heals else ids
        return Request(
            prompt_ids=prompt_ids,
            params=params,
            seed=secrets.randbelow(2**31) if params.seed is None else params.seed,
            adapter=self.adapters.choose(params.adapter, params.adapter_scale),
            grammar=self.engine.grammars.compile(params, ids),
            prompt_ngrams=Ngrams.of(prompt_ids, params.no_repeat_ngram_size) if params.no_repeat_ngram_size else None,
            healed=ids[-1] if heals else None,
            starts_reply=starts_reply,
            reply_start=reply_start,
            starts_in_reasoning=encoder.is_in_reasoning(reply_start),
            score_from=0 if score_prompt else None,
            background=background,
            dropped_tokens=dropped,
            warnings=tuple(warnings),
        )

    def _admit(self, submission: Submission) -> None:
        # An eval bounds its own share of the queue, and waits its turn instead of failing.
        limited = not all(request.background for request in submission.requests)
        with self._admitting:
            if limited and self.driver.unfinished + submission.size > self.settings.max_queue:
                raise BusyError(
                    f"the queue of {self.settings.max_queue} replies is full (HANDLER_MAX_QUEUE); try again"
                )
            if limited and self.settings.is_public:
                under_way = sum(
                    stream.unfinished
                    for stream in self._callers_streams
                    if stream.caller == submission.recipient.caller and stream.is_open
                )
                if under_way and under_way + submission.size > self.settings.max_caller_queue:
                    raise BusyError(
                        f"you have {under_way} replies under way already (HANDLER_MAX_CALLER_QUEUE); try again"
                    )
            self.driver.submit(submission)

    def _report(self, reply: Reply) -> None:
        for observer in self.on_finish:
            observer(reply)
