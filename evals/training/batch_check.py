"""Compares what a trainer feeds the model with what an eval, and later a server, will send."""

from collections.abc import Iterator
from typing import Any

from evals.runs.plan import Plan
from handler_core.encoder import PromptEncoder
from handler_core.prompts import Chat
from handler_core.turns.messages import Message

_ROWS = 8
_QUESTION = "QUESTION7MARK"
_SHOWN = 120  # characters


def faults_in_batch(loader: Any, encoder: PromptEncoder, plan: Plan) -> Iterator[str]:
    rows = loader.dataset
    if not hasattr(rows, "__len__"):
        yield "The training data is a stream, which reading would change, so its format was not checked."
        return
    batch = loader.collate_fn([rows[at] for at in range(min(_ROWS, len(rows)))])
    recipe, variables = plan.sets[0].recipe, plan.sets[0].parameters.get("chat_template_kwargs", {})
    chats = [prompt for case in plan.cases if isinstance(prompt := case.to_send(recipe), Chat) and encoder.has_template]
    if isinstance(batch, list):  # GRPO and its kin get the rows as they are, and render their prompts later
        prompts = [row["prompt"] if isinstance(row["prompt"], str) else Chat(row["prompt"]) for row in batch]
        texts = [prompt if isinstance(prompt, str) else _rendered(prompt, encoder, variables) for prompt in prompts]
        yield from _template_faults(texts, chats, encoder, variables)
        return
    if "input_ids" not in batch:
        yield "The trainer's batches have no input_ids, so their format was not checked."
        return
    vocabulary, ids = encoder.vocabulary, batch["input_ids"]
    masks = batch["attention_mask"].bool() if "attention_mask" in batch else [slice(None)] * len(ids)
    sequences = [row[mask].tolist() for row, mask in zip(ids, masks, strict=True)]
    bos = vocabulary.tokenizer.bos_token_id
    if any(sequence[:2] == [bos, bos] for sequence in sequences):
        yield "The training rows start with BOS twice, and prompts with one. Tokenize with add_special_tokens=False."
        sequences = [sequence[1:] for sequence in sequences]

    yield from _template_faults([*map(vocabulary.decode, sequences)], chats, encoder, variables)
    end_of_turn = encoder.turn_format.end_of_turn if chats else None
    ends = vocabulary.eos_ids if end_of_turn is None else {end_of_turn}
    if ends and "labels" in batch and not ends & {*batch["labels"].flatten().tolist()}:
        yield (
            f"The end-of-turn token {vocabulary.piece(min(ends))} is never a label in the first training rows, so the "
            "model will not learn to stop. It may be missing, be cut off, or be masked because it also pads."
        )


def _rendered(chat: Chat, encoder: PromptEncoder, variables: Any) -> str:
    return encoder.vocabulary.decode(encoder.encode(chat, variables, is_constrained=True).ids)


def _template_faults(texts: list[str], chats: list[Chat], encoder: PromptEncoder, variables: Any) -> Iterator[str]:
    def around_question(system: str | None) -> list[str]:
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        chat = Chat([*messages, {"role": "user", "content": _QUESTION}])
        return _rendered(chat, encoder, variables).split(_QUESTION)

    if not chats:
        marks = around_question(None)[-1].strip() if encoder.has_template else ""
        if marks and all(marks in text for text in texts):
            yield "The training rows have the chat template, and the eval sends raw text. Give it mode='chat'."
        return
    systems = {chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else None for chat in chats}
    frames = [around_question(system) for system in sorted(systems, key=str)[:_ROWS]]
    before_answer = frames[0][-1].rstrip(" ")
    if not any(before_answer in text for text in texts):
        yield (
            f"The training's template differs from the model's: no row has {before_answer!r} before its answer. "
            f"The first ends with {texts[0][-_SHOWN:]!r}."
        )
        return
    is_comparable = len(systems) <= _ROWS and not any(chat.tools for chat in chats)
    if is_comparable and not any(text.startswith(frame[0].rstrip(" ")) for text in texts for frame in frames):
        yield (
            "The training's template or system prompt differs from the eval's. "
            f"Its first row starts with {texts[0][:_SHOWN]!r}, and the eval with {frames[0][0][:_SHOWN]!r}."
        )
