"""The choice of a token for each row of logits: what it means, and how plain PyTorch computes it."""
