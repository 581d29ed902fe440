"""Checkpoints that FSDP or DeepSpeed saved in one piece for each process."""

import shlex
from pathlib import Path


def merge_advice(folder: Path) -> str:
    """How to make a model of such a checkpoint. Empty for any other folder."""
    place = shlex.quote(str(folder))
    if shard := next(
        (file for file in sorted(folder.glob("**/*.distcp")) if "optimizer" not in file.parent.name), None
    ):
        kind, command = "FSDP", f"accelerate merge-weights {shlex.quote(str(shard.parent))} {place}"
    elif any(folder.glob("global_step*/*model_states.pt")):
        script = shlex.quote(str(folder / "zero_to_fp32.py"))
        kind, command = "DeepSpeed ZeRO", f"python {script} {place} {place} --safe_serialization"
    else:
        return ""
    return f"It holds {kind} shards. Merge them with `{command}`, and put the model's config.json and tokenizer there."
