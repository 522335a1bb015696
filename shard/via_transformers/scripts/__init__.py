"""What preflight, which imports no transformers, runs in a child interpreter."""
