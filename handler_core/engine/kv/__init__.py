"""The KV cache: which slot holds which token, and attention over those slots."""
