"""python -m benchmarks"""

import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import median
from typing import Annotated, Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer import Option

from benchmarks import peers
from benchmarks.timing import PeerProcess, Timing, read_bytes_per_second
from benchmarks.workloads import WORKLOADS, load_workload
from handler_core.devices import choose_device, choose_dtype
from handler_core.settings import Settings

_OURS = "ours"
_TRANSFORMERS = {"generate": peers.Generate, "padded": peers.Padded, "continuous": peers.Continuous}


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "auto",
    adapter: Annotated[str | None, Option(help="A LoRA adapter that every request uses.")] = None,
    workload: Annotated[list[str] | None, Option(help=f"{', '.join(WORKLOADS)}. Default: all.")] = None,
    peer: Annotated[list[str] | None, Option(help=f"{', '.join(_TRANSFORMERS)}, or none. Default: all.")] = None,
    server: Annotated[list[str] | None, Option(help="An OpenAI-compatible server, as http://HOST:PORT/v1.")] = None,
    variant: Annotated[list[str] | None, Option(help="Ours with one setting changed, as speculation=false.")] = None,
    clients: Annotated[int | None, Option(help="Requests at one time in the sweep. Default: all.")] = None,
    rounds: int = 3,
    quick: Annotated[bool, Option("--quick", help="One round of a quarter of the requests and tokens.")] = False,
) -> None:
    """Time the workloads on us and on our peers, in turns."""
    given: dict[str, Any] = {"model": model, "dtype": dtype, "adapters": {"lora": adapter} if adapter else None}
    settings = Settings.read(**given)
    makers: dict[str, tuple[Any, object]] = {_OURS: (peers.Ours, settings)}
    makers |= {each: (peers.Ours, Settings.read(**given | dict([each.split("=", 1)]))) for each in variant or []}
    makers |= {name: (_TRANSFORMERS[name], settings) for name in peer or _TRANSFORMERS if name != "none"}
    makers |= {url: (peers.Server, url) for url in server or []}
    tokenizer = AutoTokenizer.from_pretrained(model)

    timings: dict[str, dict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        processes = {name: stack.enter_context(closing(PeerProcess(*maker))) for name, maker in makers.items()}
        for process in processes.values():
            process.time(load_workload("steps", tokenizer, 0, quick=True))
        for round in range(1, 2 if quick else rounds + 1):
            for name in workload or WORKLOADS:
                loaded = load_workload(name, tokenizer, round, quick=quick, clients=clients)
                for label, process in processes.items():
                    if label != "padded" or loaded.clients > 1:  # a batch of one is `generate`
                        timings[name][label].append(timing := process.time(loaded))
                        print(f"round {round}, {name}, {label}: {timing.rate:.1f} tokens/s", file=sys.stderr)
    _print_table(timings, server or [])
    _print_limit(settings, timings)


def _print_table(timings: dict[str, dict[str, list[Timing]]], servers: list[str]) -> None:
    print("| Workload | Peer | tokens/s | range | ours ÷ peer | first token, s | peak MB |\n" + "|---" * 7 + "|")
    for name, by_peer in timings.items():
        for label, own in by_peer.items():
            rates = [each.rate for each in own]
            ratio = median(ours.rate / each.rate for ours, each in zip(by_peer[_OURS], own, strict=True))
            first = median(each.first_token_seconds for each in own)
            memory = "" if label in servers else f"{own[-1].peak_megabytes:,.0f}"
            spread = f"{min(rates):.0f} to {max(rates):.0f}"
            print(f"| {name} | {label} | {median(rates):.1f} | {spread} | {ratio:.2f} | {first:.2f} | {memory} |")


def _print_limit(settings: Settings, timings: dict[str, dict[str, list[Timing]]]) -> None:
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(settings.model))
    size = model.num_parameters() * dtype.itemsize
    limit = read_bytes_per_second(device, size) / size
    print(f"\n{settings.model}, {dtype}, {device}, {torch.get_num_threads()} threads, torch {torch.__version__}.")
    print(f"Reading the {size / 1e6:,.0f} MB of weights once a token allows {limit:.0f} tokens/s.")
    if "solo" in timings:
        print(f"On solo we reach {median(each.rate for each in timings['solo'][_OURS]) / limit:.0%} of that.")


if __name__ == "__main__":
    typer.run(main)
