"""A training's checkpoints, and what they have forgotten."""
