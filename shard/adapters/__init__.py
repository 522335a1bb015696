"""LoRA adapters as PEFT saves them, and how they fit a model. It is free of torch, because preflight uses it too."""
