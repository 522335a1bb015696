"""Turns crops of images into embeddings for the decoder."""
