"""Which model or worker a request is for, and its wait until that can take it."""
