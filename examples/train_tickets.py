"""The training of docs/tutorial.md: `python -m examples.train_tickets FOLDER [MAX_STEPS]`.

It teaches a small model to sort support tickets. Some of its few rows are mislabelled, so training for too long makes
it worse. The callback sees that, and the training stops early.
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
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

import evals

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Sort the ticket."
THINGS = (
    *("lamp", "kettle", "jacket", "printer", "backpack", "blender", "tent", "keyboard", "rug", "drill"),
    *("toaster", "camera", "chair", "helmet", "watch", "speaker", "mirror", "suitcase", "heater", "bicycle"),
)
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


def main(folder: Path, max_steps: int = 300) -> None:
    set_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    train = write_data(folder)
    tokenizer = AutoTokenizer.from_pretrained(BASE)

    def encoded(row: dict[str, str]) -> dict[str, list[int]]:
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        reply = [*tokenizer.encode(row["label"]), tokenizer.eos_token_id]
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype="float32"), lora)
    arguments = TrainingArguments(
        str(folder / "training"),
        max_steps=max_steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=20,
        eval_strategy="steps",
        eval_steps=20,
        save_steps=20,
        metric_for_best_model="score",
        load_best_model_at_end=True,
    )
    scoring = evals.EvalCallback(
        folder / "test.jsonl", train=folder / "train.jsonl", common={"max_new_tokens": 16}, out="runs/tickets"
    )
    Trainer(
        model,
        arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[*map(encoded, train)],
        eval_dataset=[*map(encoded, train[:4])],  # the Trainer evaluates only if it has some
        callbacks=[scoring, EarlyStoppingCallback(2)],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:3]))
