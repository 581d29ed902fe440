"""python -m benchmarks.divergence: how far 8-bit weights move the next token's distribution from 16-bit ones."""

import torch
import typer

from benchmarks.workloads import load_workload
from handler_core.loading import load
from handler_core.settings import Settings


@torch.inference_mode()
def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Over every position of each workload's last prompt and of the 16-bit model's greedy reply to it."""
    whole, small = (load(Settings(model=model, dtype="bfloat16", int8=int8)) for int8 in (False, True))
    divergences, agreements = [], []
    for name in ("solo", "sweep", "steps"):
        prompt = torch.tensor(
            [load_workload(name, whole.tokenizers[None], 1).requests[-1].ids], device=whole.model.device
        )
        ids = whole.model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=96, do_sample=False)
        exact, rounded = (each.model(ids).logits[0].float().log_softmax(-1) for each in (whole, small))
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
        agreements.append(exact.argmax(-1) == rounded.argmax(-1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float().mean()
    print(
        f"Mean KL {divergence.mean():.4f} nats over {len(divergence)} positions; the same top token at {agreement:.1%}."
    )


if __name__ == "__main__":
    typer.run(main)
