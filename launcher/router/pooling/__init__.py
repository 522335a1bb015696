"""A call that embeds or reranks, whichever protocol brought it: its fields, its inputs, and its life."""
