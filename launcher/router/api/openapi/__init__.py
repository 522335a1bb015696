"""The description of the HTTP routes."""
