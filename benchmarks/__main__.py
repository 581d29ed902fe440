"""python -m benchmarks"""

from functools import partial
from typing import Annotated, Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer import Option

from benchmarks import peers
from benchmarks.ours import Ours
from benchmarks.timing import print_bandwidth_limit, print_table, time_in_turns
from benchmarks.workloads import WORKLOADS
from handler_core.models.devices import choose_device
from handler_core.settings import Settings

_TRANSFORMERS = {"generate": peers.Generate, "padded": peers.Padded, "continuous": peers.Continuous}


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "auto",
    adapter: Annotated[str | None, Option(help="A LoRA adapter that every request uses.")] = None,
    workload: Annotated[list[str] | None, Option(help=f"{', '.join(WORKLOADS)}. Default: all.")] = None,
    peer: Annotated[list[str] | None, Option(help=f"{', '.join(_TRANSFORMERS)}, or none. Default: all.")] = None,
    server: Annotated[list[str] | None, Option(help="An OpenAI-compatible server, as http://HOST:PORT/v1.")] = None,
    openvino: Annotated[str | None, Option(help="The model as a GGUF file, or as OpenVINO's export.")] = None,
    variant: Annotated[
        list[str] | None, Option(help="Ours with other settings, as quantization=int8,draft=ID.")
    ] = None,
    checkout: Annotated[list[str] | None, Option(help="A folder that holds another commit of ours.")] = None,
    clients: Annotated[int | None, Option(help="Requests at one time in the sweep. Default: all.")] = None,
    rounds: int = 3,
    quick: Annotated[bool, Option("--quick", help="One round of a quarter of the requests and tokens.")] = False,
) -> None:
    """Time the workloads on us and on our peers, in turns."""
    given: dict[str, Any] = {"model": model, "dtype": dtype, "adapters": {"lora": adapter} if adapter else None}
    settings = Settings.read(**given)
    makers: dict[str, Any] = {"ours": partial(Ours, given)}
    for changes in variant or []:
        makers[changes] = partial(Ours, given | dict(change.split("=", 1) for change in changes.split(",")))
    makers |= {folder: partial(Ours, given, folder) for folder in checkout or []}
    makers |= {name: partial(_TRANSFORMERS[name], settings) for name in peer or _TRANSFORMERS if name != "none"}
    makers |= {url: partial(peers.Server, url) for url in server or []}
    makers |= {"openvino": partial(peers.OpenVino, openvino)} if openvino else {}
    tokenizer, device = AutoTokenizer.from_pretrained(model), choose_device(settings.device)
    timings = time_in_turns(makers, workload or [*WORKLOADS], tokenizer, rounds=rounds, quick=quick, clients=clients)
    print_table(timings)
    print(f"\n{model}, dtype {dtype}, {device}, {torch.get_num_threads()} threads, torch {torch.__version__}.")
    with torch.device("meta"):
        stored = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    print_bandwidth_limit(timings, device, stored.num_parameters() * stored.dtype.itemsize)


if __name__ == "__main__":
    typer.run(main)
