"""The process that holds a model, or one rank's slice of it, and runs it."""
