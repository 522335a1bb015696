"""Compute back ends. Importing this package, or `selection`, does not import torch."""
