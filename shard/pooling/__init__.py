"""Models that embed or rerank: each input is read once, and answered with one vector."""
