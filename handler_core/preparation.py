"""From a caller's prompt and parameters to a request that the engine can run. All of it runs on the caller's thread."""

import secrets
from collections.abc import Sequence
from typing import Any

from handler_core.admission import check_params, check_prompts, check_raw_parameters
from handler_core.engine.sampling.ngrams import Ngrams
from handler_core.engine.types import Request
from handler_core.errors import LimitError, RequestError
from handler_core.params import Params, clean, resolve
from handler_core.prompts import Chat, Prompt
from handler_core.served_model import ServedModel


class Preparation(ServedModel):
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
