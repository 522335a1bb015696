"""From what a client sends for an image to the crops that a shard embeds. All of it needs the extra `vision`."""
