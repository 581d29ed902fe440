"""The other ways of generating. Each gives, for every request, its new tokens and its time to the first."""

import json
import time
from importlib import import_module
from itertools import count, groupby
from typing import Any

import httpx
import numpy as np
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.workloads import BenchmarkRequest, Measurement, Workload
from handler_core.models.devices import choose_device, choose_dtype
from handler_core.settings import Settings

_PADDED_BATCH = 16
_SAMPLE = 6  # one at a time, the rate does not depend on how many requests wait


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

    def run(self, workload: Workload) -> list[Measurement]:
        requests = workload.requests[:_SAMPLE] if workload.clients > 1 else workload.requests
        return [measurement for request in requests for measurement in self._batch([request], time.perf_counter())]

    def _batch(self, requests: list[BenchmarkRequest], started: float) -> list[Measurement]:
        width, device, clock = max(len(request.ids) for request in requests), self._model.device, _Clock()
        ids = torch.tensor([[0] * (width - len(request.ids)) + request.ids for request in requests], device=device)
        mask = torch.tensor(
            [[0] * (width - len(request.ids)) + [1] * len(request.ids) for request in requests], device=device
        )
        parameters = {name: value for name, value in requests[0].parameters.items() if value or name == "top_k"}
        sampling = parameters | {"do_sample": True} if "temperature" in parameters else {"do_sample": False}
        longest = max(request.new_tokens for request in requests)
        output = self._model.generate(ids, attention_mask=mask, max_new_tokens=longest, streamer=clock, **sampling)
        return [
            Measurement(request, min(request.new_tokens, output.shape[1] - width), clock.times[1] - started)
            for request in requests
        ]


class Padded(Generate):
    """Left-padded batches of one parameter set each. Tokens past a row's own length do not count."""

    def run(self, workload: Workload) -> list[Measurement]:
        started, measurements = time.perf_counter(), []
        for _, alike in groupby(
            sorted(workload.requests, key=lambda request: str(request.parameters)),
            key=lambda request: request.parameters,
        ):
            requests = list(alike)
            for start in range(0, len(requests), _PADDED_BATCH):
                measurements += self._batch(requests[start : start + _PADDED_BATCH], started)
        return measurements


class Continuous:
    """transformers' continuous batching. Per request it takes only three parameters, and greedy as top_k 1."""

    def __init__(self, settings: Settings) -> None:
        sampling = GenerationConfig(do_sample=True, temperature=0.7, top_k=50, top_p=0.9, eos_token_id=-1)
        self._model = _transformers_model(settings)
        memory = {"num_blocks": 256, "max_batch_tokens": 512} if self._model.device.type == "cpu" else {}
        config = ContinuousBatchingConfig(per_request_processors=True, **memory)
        self._manager = self._model.init_continuous_batching(sampling, config)
        self._manager.start()

    def run(self, workload: Workload) -> list[Measurement]:
        return [
            measurement
            for start in range(0, len(workload.requests), workload.clients)
            for measurement in self._wave(workload.requests[start : start + workload.clients])
        ]

    def _wave(self, requests: list[BenchmarkRequest]) -> list[Measurement]:
        started, waiting = time.perf_counter(), {}
        for request in requests:
            temperature, top_k, top_p = (request.parameters[name] for name in ("temperature", "top_k", "top_p"))
            top_k = (top_k or self._model.config.vocab_size) if temperature else 1
            options = {"temperature": temperature or 1.0, "top_k": top_k, "top_p": top_p, "record_timestamps": True}
            waiting[self._manager.add_request(request.ids, max_new_tokens=request.new_tokens, **options)] = request
        measurements = []
        for result in self._manager:
            if result.error:
                raise RuntimeError(result.error)
            if result.is_finished():
                measurements.append(
                    Measurement(
                        waiting.pop(result.request_id), len(result.generated_tokens), result.timestamps[0] - started
                    )
                )
            if not waiting:
                break
        return measurements


class OpenVino:
    """OpenVINO GenAI's continuous batching, with its prefix cache. It needs `pip install openvino-genai`."""

    def __init__(self, path: str) -> None:
        self._genai = import_module("openvino_genai")
        scheduler = self._genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.cache_size = True, 1  # in GB
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        self._pipeline = self._genai.ContinuousBatchingPipeline(path, scheduler, "CPU", threads)
        self._tensor, self._ids = import_module("openvino").Tensor, count()

    def run(self, workload: Workload) -> list[Measurement]:
        starts = range(0, len(workload.requests), workload.clients)
        return [each for start in starts for each in self._wave(workload.requests[start : start + workload.clients])]

    def _wave(self, requests: list[BenchmarkRequest]) -> list[Measurement]:
        started, handles = time.perf_counter(), [*map(self._add, requests)]
        firsts: dict[int, float] = {}
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            now = time.perf_counter() - started
            firsts |= {at: now for at, handle in enumerate(handles) if at not in firsts and handle.can_read()}
        return [
            Measurement(request, len(handle.read_all()[0].generated_ids), firsts[at])
            for at, (request, handle) in enumerate(zip(requests, handles, strict=True))
        ]

    def _add(self, request: BenchmarkRequest) -> Any:
        sampling = {name: value for name, value in request.parameters.items() if value}
        options = sampling | {"do_sample": True, "rng_seed": request.seed} if "temperature" in sampling else {}
        config = self._genai.GenerationConfig(max_new_tokens=request.new_tokens, ignore_eos=True, **options)
        return self._pipeline.add_request(next(self._ids), self._tensor(np.array([request.ids], np.int64)), config)


class Server:
    def __init__(self, url: str) -> None:
        from evals.backends.discovery import choose_api  # `make gpu-check` needs none of the eval's libraries
        from evals.backends.http import Connection

        fresh = httpx.Limits(max_connections=None, max_keepalive_connections=0)  # llama-server drops idle ones
        self._client = httpx.Client(base_url=url, timeout=None, limits=fresh)
        self._api = choose_api(Connection(url), None)

    def run(self, workload: Workload) -> list[Measurement]:
        return workload.by_clients(self._measure)

    def _measure(self, request: BenchmarkRequest) -> Measurement:
        parameters = request.parameters | {
            "max_new_tokens": request.new_tokens,
            "seed": request.seed,
            "ignore_eos": True,
        }
        body = self._api.parameters(parameters)[0] | {
            "prompt": request.ids,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started, first, tokens = time.perf_counter(), 0.0, 0
        with self._client.stream("POST", "/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data:"):  # a server that is slow to start sends comments, to keep the line open
                    first = first or time.perf_counter() - started
                if '"completion_tokens"' in line:
                    tokens = json.loads(line.removeprefix("data:"))["usage"]["completion_tokens"]
        return Measurement(request, tokens, first)
