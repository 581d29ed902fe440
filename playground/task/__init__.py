"""The Task tab: one input at a time, under a whole recipe."""
