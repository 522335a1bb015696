"""All that a shard does only on a GPU."""
