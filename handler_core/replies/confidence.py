"""How likely a model found its own answer."""

from collections.abc import Sequence


def answer_logprob(tokens: Sequence[tuple[str, float]], reasoning: str, answer: str) -> float:
    """Sum the logprobs of all tokens after the reasoning. `tokens` are each one's text and logprob."""
    start = 0
    if reasoning:
        whole = "".join(text for text, _ in tokens)
        end_of_reasoning = whole.find(reasoning) + len(reasoning)
        start = max(end_of_reasoning, whole.find(answer, end_of_reasoning))
    logprob, position = 0.0, 0
    for text, token_logprob in tokens:
        position += len(text)
        if position > start or not reasoning:
            logprob += token_logprob
    return logprob
