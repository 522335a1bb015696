"""GGUF files: which of them make a model, and what their headers say."""
