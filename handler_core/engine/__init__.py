"""The stepped generation engine: schedule, run one forward pass, sample, emit."""
