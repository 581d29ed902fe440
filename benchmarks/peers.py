"""The ways of generating that are timed. Each gives, for every request, its new tokens and its time to the first."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import httpx
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.workloads import Ask, Job
from evals.backends.endpoint import OpenAiApi
from handler_core.core import Core
from handler_core.loading import choose_device, choose_dtype
from handler_core.settings import Settings

_PADDED_BATCH = 16
_SAMPLE = 6  # one at a time, the rate does not depend on how many requests wait


class Answer(NamedTuple):
    ask: Ask
    tokens: int
    first_token_seconds: float


class Peer(Protocol):
    def run(self, job: Job) -> list[Answer]: ...


def _by_clients(answer: Callable[[Ask], Answer], job: Job) -> list[Answer]:
    with ThreadPoolExecutor(job.clients) as clients:
        return list(clients.map(answer, job.asks))


class Ours:
    def __init__(self, settings: Settings) -> None:
        self._core = Core(settings)
        self._adapter = next(iter(settings.adapters), None)

    def run(self, job: Job) -> list[Answer]:
        if job.clients == len(job.asks):
            return self._answer(job.asks)
        return _by_clients(lambda ask: self._answer([ask])[0], job)

    def _answer(self, asks: list[Ask]) -> list[Answer]:
        fixed = {"ignore_eos": True, "adapter": self._adapter}
        items = [
            (ask.ids, ask.parameters | fixed | {"max_new_tokens": ask.new_tokens, "seed": ask.seed}) for ask in asks
        ]
        replies = self._core.generate(self._core.prepare_all(items))
        return [
            Answer(ask, len(reply.tokens), reply.first_token_seconds or 0)
            for ask, reply in zip(asks, replies, strict=True)
        ]


def _transformers_model(settings: Settings) -> Any:
    device = choose_device(settings.device)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=choose_dtype(settings.dtype, device)).to(device)
    model.generation_config = GenerationConfig(pad_token_id=0)  # no EOS, and none of the model's own sampling
    for folder in settings.adapters.values():
        model.load_adapter(folder)
    return model.eval()


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generate:
    """One request at a time, as a hand-written handler does."""

    def __init__(self, settings: Settings) -> None:
        self._model = _transformers_model(settings)

    def run(self, job: Job) -> list[Answer]:
        asks = job.asks[:_SAMPLE] if job.clients > 1 else job.asks
        return [answer for ask in asks for answer in self._batch([ask], time.perf_counter())]

    def _batch(self, asks: list[Ask], started: float) -> list[Answer]:
        width, device, clock = max(len(ask.ids) for ask in asks), self._model.device, _Clock()
        ids = torch.tensor([[0] * (width - len(ask.ids)) + ask.ids for ask in asks], device=device)
        mask = torch.tensor([[0] * (width - len(ask.ids)) + [1] * len(ask.ids) for ask in asks], device=device)
        parameters = {name: value for name, value in asks[0].parameters.items() if value or name == "top_k"}
        sampling = parameters | {"do_sample": True} if "temperature" in parameters else {"do_sample": False}
        longest = max(ask.new_tokens for ask in asks)
        output = self._model.generate(ids, attention_mask=mask, max_new_tokens=longest, streamer=clock, **sampling)
        return [Answer(ask, min(ask.new_tokens, output.shape[1] - width), clock.times[1] - started) for ask in asks]


class Padded(Generate):
    """Left-padded batches of one parameter set each. Tokens past a row's own length do not count."""

    def run(self, job: Job) -> list[Answer]:
        started, answers = time.perf_counter(), []
        for _, alike in groupby(sorted(job.asks, key=lambda ask: str(ask.parameters)), key=lambda ask: ask.parameters):
            asks = list(alike)
            for start in range(0, len(asks), _PADDED_BATCH):
                answers += self._batch(asks[start : start + _PADDED_BATCH], started)
        return answers


class Continuous:
    """transformers' continuous batching. Per request it takes only three parameters, and greedy as top_k 1."""

    def __init__(self, settings: Settings) -> None:
        sampling = GenerationConfig(do_sample=True, temperature=0.7, top_k=50, top_p=0.9, eos_token_id=-1)
        self._model = _transformers_model(settings)
        memory = {"num_blocks": 256, "max_batch_tokens": 512} if self._model.device.type == "cpu" else {}
        config = ContinuousBatchingConfig(per_request_processors=True, **memory)
        self._manager = self._model.init_continuous_batching(sampling, config)
        self._manager.start()

    def run(self, job: Job) -> list[Answer]:
        return [
            answer
            for start in range(0, len(job.asks), job.clients)
            for answer in self._wave(job.asks[start : start + job.clients])
        ]

    def _wave(self, asks: list[Ask]) -> list[Answer]:
        started, waiting = time.perf_counter(), {}
        for ask in asks:
            temperature, top_k, top_p = (ask.parameters[name] for name in ("temperature", "top_k", "top_p"))
            top_k = (top_k or self._model.config.vocab_size) if temperature else 1
            options = {"temperature": temperature or 1.0, "top_k": top_k, "top_p": top_p, "record_timestamps": True}
            waiting[self._manager.add_request(ask.ids, max_new_tokens=ask.new_tokens, **options)] = ask
        answers = []
        for result in self._manager:
            if result.error:
                raise RuntimeError(result.error)
            if result.is_finished():
                answers.append(
                    Answer(waiting.pop(result.request_id), len(result.generated_tokens), result.timestamps[0] - started)
                )
            if not waiting:
                break
        return answers


class Server:
    def __init__(self, url: str) -> None:
        fresh = httpx.Limits(max_connections=None, max_keepalive_connections=0)  # llama-server drops idle ones
        self._client = httpx.Client(base_url=url, timeout=None, limits=fresh)
        model = self._client.get("/models").raise_for_status().json()["data"][0]
        self._api = OpenAiApi(model["id"], model["owned_by"])

    def run(self, job: Job) -> list[Answer]:
        return _by_clients(self._answer, job)

    def _answer(self, ask: Ask) -> Answer:
        parameters = ask.parameters | {"max_new_tokens": ask.new_tokens, "seed": ask.seed, "ignore_eos": True}
        body = self._api.parameters(parameters) | {
            "prompt": ask.ids,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started, first, tokens = time.perf_counter(), 0.0, 0
        with self._client.stream("POST", "/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                first = first or time.perf_counter() - started
                if '"completion_tokens"' in line:
                    tokens = json.loads(line.removeprefix("data:"))["usage"]["completion_tokens"]
        return Answer(ask, tokens, first)
