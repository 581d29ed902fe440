"""The nouns that all other packages share: cases, sets, the spec, and a run's records."""
