"""python -m benchmarks.divergence: how far `int8` moves the next token's distribution from that of 16 bits."""

import torch
import typer

from benchmarks.workloads import load_workload
from handler_core.core import Core
from handler_core.settings import Settings


@torch.inference_mode()
def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Over every position of each workload's last prompt and of the 16-bit model's greedy reply to it."""
    whole, small = (Core(Settings(model=model, quantization=kind)) for kind in (None, "int8"))
    divergences, agreements = [], []
    for name in ("solo", "sweep", "steps"):
        prompt = load_workload(name, whole.vocabulary.tokenizer, 1).requests[-1].ids
        (reply,) = whole.generate([whole.prepare(prompt, {"max_new_tokens": 96, "temperature": 0})])
        ids = torch.tensor([prompt + reply.ids], device=whole.device)
        exact, rounded = (core.engine.model(ids).logits[0].float().log_softmax(-1) for core in (whole, small))
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
        agreements.append(exact.argmax(-1) == rounded.argmax(-1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float().mean()
    print(
        f"Mean KL {divergence.mean():.4f} nats over {len(divergence)} positions; the same top token at {agreement:.1%}."
    )


if __name__ == "__main__":
    typer.run(main)
