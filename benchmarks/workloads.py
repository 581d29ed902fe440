"""The workloads as token ids, so that every peer gets the very same prompts."""

import json
import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

WORKLOADS: dict[str, Any] = json.loads(Path(__file__).with_name("workloads.json").read_bytes())
PROSE: str = WORKLOADS["sweep"]["requests"][0]["messages"][0]["content"]
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class BenchmarkRequest:
    ids: list[int]
    new_tokens: int
    parameters: dict[str, Any]
    seed: int


class Measurement(NamedTuple):
    request: BenchmarkRequest
    tokens: int
    first_token_seconds: float


@dataclass(frozen=True)
class Workload:
    requests: list[BenchmarkRequest]
    clients: int  # how many requests are under way at one time
    counts: Literal["new", "decoded", "prompt"] = "new"

    def by_clients(self, measure: Callable[[BenchmarkRequest], Measurement]) -> list[Measurement]:
        with ThreadPoolExecutor(self.clients) as clients:
            return list(clients.map(measure, self.requests))

    def rate(self, measurements: list[Measurement], seconds: float) -> float:
        if self.counts == "prompt":
            return sum(len(measurement.request.ids) for measurement in measurements) / seconds
        if self.counts == "decoded":
            seconds -= sum(measurement.first_token_seconds for measurement in measurements)
            return sum(measurement.tokens - 1 for measurement in measurements) / seconds
        return sum(measurement.tokens for measurement in measurements) / seconds


def load_workload(
    name: str, tokenizer: Any, round: int, *, quick: bool = False, clients: int | None = None
) -> Workload:
    """Each round has other prompts, so that no peer finds them in its cache."""
    workload, requests, rng = WORKLOADS[name], [], random.Random(round)
    seeds: dict[tuple[int, ...], int] = {}

    def random_ids(count: int) -> list[int]:
        """Return words in no order, which leaves speculation nothing to find."""
        return list(tokenizer.encode(" ".join(rng.choices(PROSE.split(), k=count)))[: count // 4 if quick else count])

    shared = random_ids(workload.get("shared_words", 0))
    for request, repeat in ((entry, at) for entry in workload["requests"] for at in range(entry.get("times", 1))):
        if count := request.get("random_words"):
            ids = shared + random_ids(count + repeat * request.get("growth", 0))
        else:
            ids = _chat_ids(request["messages"], tokenizer, round)
        seed = seeds.setdefault(tuple(ids), 1000 * round + len(seeds))  # as in an eval: one a prompt
        new_tokens = math.ceil(request["new_tokens"] / 4) if quick else request["new_tokens"]
        requests.append(BenchmarkRequest(ids, new_tokens, _OFF | request["parameters"], seed))
    requests = requests[:: 4 if quick else 1]
    return Workload(
        requests, (clients or len(requests)) if workload["concurrent"] else 1, workload.get("counts", "new")
    )


def _chat_ids(messages: list[dict[str, str]], tokenizer: Any, round: int) -> list[int]:
    messages = [messages[0] | {"content": f"{round}. {messages[0]['content']}"}, *messages[1:]]
    prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + prefill
    return list(tokenizer.encode(text, add_special_tokens=False))
