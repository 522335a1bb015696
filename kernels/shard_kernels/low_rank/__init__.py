"""The LoRA terms that adapters add to a linear layer, each at its own rows of a step."""
