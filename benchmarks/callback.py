"""python -m benchmarks.callback: one evaluation of a LoRA in memory, beside a padded `generate` loop."""

import resource
import time

import peft
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import evals
from benchmarks.workloads import PROSE

_BATCH, _NEW_TOKENS = 16, 16


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rows: int = 200) -> None:
    """All rows share an instruction. Our time has all of the set-up, as at each evaluation of a training."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")).eval()
    system = {"role": "system", "content": PROSE[:400]}
    chats = [[system, {"role": "user", "content": f"Where is order {37 * row}? It is late."}] for row in range(rows)]

    held, started = _peak_megabytes(), time.perf_counter()
    data, common = [{"messages": chat} for chat in chats], {"max_new_tokens": _NEW_TOKENS}
    ours = evals.evaluate(data, model=tuned, tokenizer=tokenizer, common=common, progress=False).outputs["text"]
    seconds, extra = time.perf_counter() - started, _peak_megabytes() - held

    started, theirs = time.perf_counter(), []
    for start in range(0, rows, _BATCH):
        batch = chats[start : start + _BATCH]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        new = tuned.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        theirs += tokenizer.batch_decode(new, skip_special_tokens=True)
    padded = time.perf_counter() - started
    print(f"Ours: {seconds:.1f} s, and {extra:,.0f} MB more at the peak. Padded generate: {padded:.1f} s.")
    print(f"That is {padded / seconds:.1f} times as fast, and {(ours == theirs).sum()} of {rows} replies are the same.")


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


if __name__ == "__main__":
    typer.run(main)
