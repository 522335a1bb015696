"""Turns requests into steps, and steps into tokens. Only rank 0 of a replica runs this."""
