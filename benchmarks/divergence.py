"""python -m benchmarks.divergence: how far `int8` moves the next token's distribution from that of 16 bits."""

import torch
import typer

from benchmarks.workloads import PROSE, load_workload
from handler_core.core import Core
from handler_core.settings import Settings


@torch.inference_mode()
def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Compare them over some chats with the 16-bit model's greedy replies, and after texts of one token."""
    whole, small = (Core(Settings(model=model, quantization=kind)) for kind in (None, "int8"))
    tokenizer, chats = whole.vocabulary.tokenizer, []
    for name in ("solo", "sweep", "steps"):
        prompt = load_workload(name, tokenizer, 1).requests[-1].ids
        (reply,) = whole.generate([whole.prepare(prompt, {"max_new_tokens": 96, "temperature": 0})])
        chats.append([prompt + reply.ids])
    firsts = [[id] for id in sorted({chats[0][0][0], *tokenizer.encode(PROSE)})]
    for title, batches in {"Chats": chats, "After a first token": [firsts]}.items():
        exact, rounded = (torch.cat([_logprobs(core, ids) for ids in batches]) for core in (whole, small))
        divergence = (exact.exp() * (exact - rounded)).sum(-1)
        agreement = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
        print(
            f"{title}: mean KL {divergence.mean():.4f} nats and at most {divergence.max():.4f}, "
            f"over {len(divergence)} positions; the same top token at {agreement:.1%}."
        )
    print(f"The weights take {small.info.weight_bytes / 1e6:,.0f} MB, from {whole.info.weight_bytes / 1e6:,.0f}.")


def _logprobs(core: Core, ids: list[list[int]]) -> torch.Tensor:
    logits: torch.Tensor = core.engine.model(torch.tensor(ids, device=core.device)).logits
    return logits.flatten(0, 1).float().log_softmax(-1)


if __name__ == "__main__":
    typer.run(main)
