"""The workloads as token ids, so that every peer gets the very same prompts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKLOADS: dict[str, Any] = json.loads(Path(__file__).with_name("workloads.json").read_bytes())
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class BenchmarkRequest:
    ids: list[int]
    new_tokens: int
    parameters: dict[str, Any]
    seed: int


@dataclass(frozen=True)
class Workload:
    requests: list[BenchmarkRequest]
    clients: int  # how many requests are under way at one time


def load_workload(
    name: str, tokenizer: Any, round: int, *, quick: bool = False, clients: int | None = None
) -> Workload:
    """Each round's prompts start with its number, so that no peer finds them in its cache."""
    workload, requests, seeds = WORKLOADS[name], [], {}  # type: ignore[var-annotated]
    for request in workload["requests"]:
        first, *later = request["messages"]
        messages = [first | {"content": f"{round}. {first['content']}"}, *later]
        prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + prefill
        ids = tokenizer.encode(text, add_special_tokens=False)
        seed = seeds.setdefault(text, 1000 * round + len(seeds))  # as in an eval: one a prompt
        new_tokens = max(2, request["new_tokens"] // 4) if quick else request["new_tokens"]
        requests.append(BenchmarkRequest(ids, new_tokens, _OFF | request["parameters"], seed))
    requests = requests[:: 4 if quick and len(requests) > 1 else 1]
    return Workload(requests, (clients or len(requests)) if workload["concurrent"] else 1)
