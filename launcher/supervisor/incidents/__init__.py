"""Failures: noticing one, gathering evidence, naming its cause, and keeping the record."""
