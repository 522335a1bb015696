"""Models that embed or rerank: how a checkpoint tells its task, and what follows from that for its plan."""
