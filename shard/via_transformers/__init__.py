"""Models without a native family: transformers computes them, around our paged attention or with its own cache.

`layouts.py` is free of torch, because preflight uses it too.
"""
