"""Tensor parallelism: the collectives through which the ranks of a replica compute one model."""
