"""Finds or downloads a model, and checks its tokenizer, chat template and image processor."""
