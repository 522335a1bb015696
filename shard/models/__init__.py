"""The native decoder, its layers, and the loading of their weights."""
