"""What a made-up model asks of a back end, if it has something of every family but Llama's."""

import torch

from shard_kernels.interface import Attention, Norm
from shard_kernels.self_test import DeltaNetUsed, ExpertsUsed, KernelsUsed
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu.mixtures import ROUTERS, SOME

_NORM = Norm(SOME, None, 1e-6, False)
_ROTARY = torch.zeros(1, 8)

EVERY_FEATURE = KernelsUsed(
    attentions=[
        Attention(2, 1, 16, 0.25, 128, rotary=_ROTARY, rotary_axes=(0, 1, 2, 1), value_norm=_NORM, sinks=SOME),
        Attention(1, 1, 16, 0.25, query_norm=_NORM, queries_only=True),
        Attention(2, 1, 24, 0.25, rotary=_ROTARY, sees_ahead=True, latent_dim=16),
    ],
    activations=[],
    routers=[ROUTERS["uneven groups"]],
    experts=[ExpertsUsed("clamped_swiglu", SCHEMES["nvfp4"], has_biases=True), ExpertsUsed("silu")],
    delta_nets=[DeltaNetUsed(16, 16, 4)],
    head_linear=True,
)
