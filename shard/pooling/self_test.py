"""Tests the operations that an encoder takes from torch, against sums that are written out."""

import torch
from torch import Tensor

from shard.pooling.attention import BeginAttention
from shard.pooling.encoder import Product
from shard_kernels.interface import Attention
from shard_proto.causes import Cause
from shard_proto.child import Fault

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # of the largest value
_LENGTHS = (3, 3, 70)


def check_products(dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((70, 136), (104, 136), (104,)))
    result = Product(weight.to(device, dtype), bias.to(device, dtype))(x.to(device))
    _compare("a product", result, (x[:, None] * weight).sum(dim=2) + bias, dtype)


def check_attention(begin: BeginAttention, spec: Attention, dtype: torch.dtype) -> None:
    qkv = torch.randn(sum(_LENGTHS), 3, spec.heads, spec.head_dim, generator=torch.Generator().manual_seed(0))
    expected = []
    for part in qkv.split_with_sizes(_LENGTHS):
        queries, keys, values = part.unbind(1)
        weights = ((queries[:, None] * keys).sum(dim=3, keepdim=True) * spec.scale).softmax(dim=1)
        expected.append((weights * values).sum(dim=1).flatten(1))
    _compare("attention", begin(_LENGTHS)(qkv.flatten(1)), torch.cat(expected), dtype)


def _compare(operation: str, result: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    error = float((result.float().cpu() - expected).abs().max() / expected.abs().max())
    if not error <= _TOLERANCE[dtype]:  # written so that a NaN fails too
        problem = f"torch computes {operation} in {dtype} wrongly: it is off by {error:.2g} of the largest value"
        raise Fault(Cause.SELF_TEST_FAILED, problem)
