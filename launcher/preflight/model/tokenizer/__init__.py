"""Loads a checkpoint's tokenizer, converting it if need be, and checks it against the model."""
