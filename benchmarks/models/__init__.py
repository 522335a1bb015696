"""Measurements of particular kinds of model."""
