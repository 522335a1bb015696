"""Random recurrent layers, for the self-test and the tests."""

import torch

from shard_kernels.interface import DeltaNet, Norm


def random_delta_net(
    key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, generator: torch.Generator
) -> DeltaNet:
    """Its first head remembers for hundreds of tokens, and its last for about one."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    return DeltaNet(
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        convolution=torch.randn(channels, taps, generator=generator) / 2,
        decay_rates=torch.logspace(-2, 0, value_heads),
        step_biases=torch.randn(value_heads, generator=generator),
        # So large an epsilon keeps the norm from hiding a wrong scale.
        norm=Norm(1 + torch.rand(value_dim, generator=generator), None, 1e-3, centered=False),
    )
