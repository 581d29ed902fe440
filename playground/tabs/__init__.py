"""The Chat, Completion and Continuation tabs."""
