"""Replays prompts under several parameter sets and compares the results. The command line is the public interface."""
