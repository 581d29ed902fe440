"""What to ask the evaluator next: everything, more prompts until it is sure, or a search."""
