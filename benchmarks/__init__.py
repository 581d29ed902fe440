"""Speed beside transformers and any OpenAI-compatible server. docs/performance.md has the method."""
