"""From a name or a folder to a loaded model, its tokenizer and its adapters."""
