"""make gpu-check: exactness and speed on this machine's GPU, as a report to paste into an issue.

It needs no network and no Gradio. Without a GPU it runs its small form, on the CPU.
"""

import gc
import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from peft import PeftModel
from typer import Option

from benchmarks import peers
from benchmarks.ours import Ours
from benchmarks.random_models import SHAPES, save_model
from benchmarks.timing import print_bandwidth_limit, print_table, time_in_turns
from benchmarks.workloads import load_workload
from handler_core.core import Core
from handler_core.models.devices import choose_device
from handler_core.settings import Settings

_NEW_TOKENS = 16
_MAX_LOGPROB_ERROR = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}  # on average, in nats
_KV_CACHE_MB = 4096  # several peers share the GPU


def main(
    shape: Annotated[
        list[str] | None, Option(help=f"{', '.join(SHAPES)}. Default: those that suit the device.")
    ] = None,
    rounds: int = 2,
) -> None:
    """Exits with 1 if a check of exactness fails."""
    transformers.logging.disable_progress_bar()
    device = choose_device("auto")
    name = torch.cuda.get_device_name() if device == "cuda" else f"{device} ({platform.machine()})"
    print(f"# {name}, torch {torch.__version__}, transformers {transformers.__version__}")
    is_exact = True
    for shape_name in shape or (["small"] if device == "cpu" else ["small", "llama-3.2-1b", "qwen3-8b"]):
        print(f"\n## {shape_name}\n")
        with tempfile.TemporaryDirectory() as scratch:
            model, lora = Path(scratch, "model"), Path(scratch, "lora")
            save_model(shape_name, model, lora)
            given: dict[str, Any] = {
                "model": str(model),
                "dtype": "float32" if shape_name == "small" else "auto",
                "kv_cache_mb": _KV_CACHE_MB,
            }
            variants = {"ours": given, "with a LoRA": given | {"adapters": {"lora": str(lora)}}}
            if device == "cuda":
                variants["without graphs"] = given | {"cuda_graphs": False}
            for label, settings in variants.items():
                is_exact &= _check(label, Settings.read(**settings))
                gc.collect()
                torch.cuda.empty_cache()
            _measure(variants, device, rounds, quick=shape_name == "small")
    print("\nEvery check of exactness passed." if is_exact else "\nA check of exactness FAILED.")
    raise typer.Exit(0 if is_exact else 1)


@torch.no_grad()
def _check(label: str, settings: Settings) -> bool:
    """Our logprobs of our own replies against transformers' and peft's, and the replies alone against a batch."""
    core = Core(settings)
    prompts = [request.ids for request in load_workload("sweep", core.vocabulary.tokenizer, 1).requests[:8]]
    parameters = {"max_new_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    requests = [core.prepare(ids, parameters | {"adapter": next(iter(settings.adapters), None)}) for ids in prompts]
    replies = core.generate(requests)
    same = sum(core.generate([reply.request])[0].ids == reply.ids for reply in replies)
    core.driver.close()
    reference: Any = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=core.info.dtype)
    for folder in settings.adapters.values():
        reference = PeftModel.from_pretrained(reference, folder)
    reference.to(core.device)
    errors = []
    for ids, reply in zip(prompts, replies, strict=True):
        logits = reference(torch.tensor([ids + reply.ids[:-1]], device=core.device)).logits[0, -_NEW_TOKENS:]
        expected = logits.float().log_softmax(-1)[range(_NEW_TOKENS), reply.ids].tolist()
        errors += [abs(own - (token.logprob or 0)) for own, token in zip(expected, reply.tokens, strict=True)]
    error = sum(errors) / len(errors)
    passed = error <= _MAX_LOGPROB_ERROR[core.info.dtype]
    paths = ", ".join([core.runner_name, *core.engine.runner_choice.fast_paths])
    print(
        f"- {label} ({core.info.dtype}, {paths}): {'ok' if passed else 'FAILED'}. Logprobs are {error:.2g} from "
        f"transformers' on average; {same} of {len(replies)} replies are the same alone and in a batch."
    )
    return passed


def _measure(variants: dict[str, Any], device: str, rounds: int, *, quick: bool) -> None:
    settings = Settings.read(**variants["ours"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    others: dict[str, Any] = {label: partial(Ours, each) for label, each in variants.items()}
    others |= {"generate": partial(peers.Generate, settings), "padded": partial(peers.Padded, settings)}
    timings: Any = {}
    for label, make in others.items():  # one at a time, since five copies of a large model fit no GPU
        own = time_in_turns({label: make}, ["solo", "sweep", "steps"], tokenizer, rounds=rounds, quick=quick)
        for workload, by_peer in own.items():
            timings.setdefault(workload, {}).update(by_peer)
    print()
    print_table(timings)
    print()
    size = sum(file.stat().st_size for file in Path(settings.model).glob("*.safetensors"))
    print_bandwidth_limit(timings, device, size)


if __name__ == "__main__":
    typer.run(main)
