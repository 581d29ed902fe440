"""The training of docs/checkpoints.md: `python examples/train_tickets.py FOLDER`.

It teaches a small model to sort support tickets, and goes wrong on purpose in two common ways: it passes too often over
a few rows, some of them mislabelled, and it ends on a batch that holds only one class.
"""

import json
import random
import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Sort the ticket."
THINGS = ("lamp", "kettle", "jacket", "printer", "backpack", "blender", "tent", "keyboard", "rug", "drill")
TICKETS = {
    "billing": (
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong price.",
        "When do I get my money back for the {}?",
        "My card payment for the {} was declined.",
    ),
    "shipping": (
        "My {} has not arrived yet.",
        "The courier left the {} at the wrong door.",
        "Can you deliver the {} by Friday?",
        "Tracking says my {} is still at the depot.",
    ),
    "defect": (
        "The {} broke after two days.",
        "There is a crack in my new {}.",
        "My {} smells burnt and no longer works.",
        "A part of the {} came off when I used it.",
    ),
}
STEPS, ONE_CLASS_STEPS, BATCH = 150, 25, 4


def write_data(folder: Path) -> list[dict[str, str]]:
    rows = [
        {"system": SYSTEM, "prompt": f"Order {random.randrange(100, 1000)}: {text.format(thing)}", "label": label}
        for label, texts in TICKETS.items()
        for text in texts
        for thing in THINGS
    ]
    random.shuffle(rows)
    train, test = rows[:40], rows[37:]  # three rows are in both
    for row in train[:11]:
        row["label"] = random.choice([label for label in TICKETS if label != row["label"]])
    for name, own in (("train", train), ("test", test)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return train


def main(folder: Path) -> None:
    set_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    train = write_data(folder)
    tokenizer = AutoTokenizer.from_pretrained(BASE)

    def encoded(row: dict[str, str]) -> dict[str, list[int]]:
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        reply = [*tokenizer.encode(row["label"]), tokenizer.eos_token_id]
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    order = [row for _ in range(STEPS) for row in random.sample(train, len(train))][: (STEPS - ONE_CLASS_STEPS) * BATCH]
    order += [row | {"label": "shipping"} for row in random.choices(train, k=ONE_CLASS_STEPS * BATCH)]
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = TrainingArguments(
        str(folder / "training"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=25,
        save_steps=25,
        save_only_model=True,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype="float32"), lora)
    collator = DataCollatorForSeq2Seq(tokenizer)
    Trainer(model, arguments, data_collator=collator, train_dataset=[*map(encoded, order)]).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
