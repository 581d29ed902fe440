"""The ways to run a forward pass, and the probe that chooses among them."""
