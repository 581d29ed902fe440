"""Intervals, tests and stopping rules. They know scores and clusters, and nothing of runs."""
