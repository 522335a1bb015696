"""Whose a request is, which model or worker it is for, and its wait until that can take it."""
