"""From the text that a model writes to its reasoning, its answer and its tool calls."""
