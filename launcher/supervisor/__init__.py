"""Starts, watches, diagnoses and replaces every other process, from one loop that never blocks."""
