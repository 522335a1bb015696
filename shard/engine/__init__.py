"""Turns requests into steps, and steps into tokens."""
