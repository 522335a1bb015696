"""Models without a native family: transformers computes them, around our paged attention."""
