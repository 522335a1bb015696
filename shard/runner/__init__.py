"""Runs a batch through the model on this rank's device."""
