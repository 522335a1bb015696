"""The kinds of part that a layer is made of: a mixer, and a feed-forward part.

A kind is described here, without torch, and computed by a class of `shard/models/layers/`.
"""
