"""How requests share a step: places in the batch, time for prompts, and image tiles."""
