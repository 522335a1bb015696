"""What the cache manager hands out: pages, window pages and recurrent states, each with its own prefix cache."""
