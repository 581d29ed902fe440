"""The Eval tab: thin layers over `evals`."""
