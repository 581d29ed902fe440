"""The parts of a conversation, and how reasoning and tool calls are written in plain text."""
