"""Gated DeltaNet in plain PyTorch, a token at a time, which defines it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.interface import BackendSettings, DeltaNet, RecurrentOp

L2_EPS = 1e-6


def placed(spec: DeltaNet, device: torch.device) -> DeltaNet:
    """With its tensors in float32 on that device."""

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32).contiguous()

    return replace(
        spec,
        convolution=place(spec.convolution),
        decay_rates=place(spec.decay_rates),
        step_biases=place(spec.step_biases),
        norm=replace(spec.norm, weight=place(spec.norm.weight)),
    )


class PlainDeltaNet(RecurrentOp):
    """A state is each value head's [key_dim, value_dim], and then the latest inputs as [age, channel], oldest first."""

    def __init__(self, spec: DeltaNet, settings: BackendSettings) -> None:
        super().__init__(placed(spec, settings.device), settings)

    def __call__(self, qkv: Tensor, gates: Tensor, metadata: Any) -> Tensor:
        spans = metadata.spans
        results = []
        for index, slot in enumerate(spans.state_slots.tolist()):
            state = self.states[slot]
            if spans.starts[index] == 0:
                state.zero_()
            rows = range(spans.first_rows[index], spans.first_rows[index + 1])
            results += [self._advance(state, qkv[row].float(), gates[row].float()) for row in rows]
        return torch.stack(results).to(qkv.dtype)

    def _advance(self, state: Tensor, qkv: Tensor, gates: Tensor) -> Tensor:
        spec = self.spec
        memory = state[: spec.memory_elements].view(spec.value_heads, spec.key_dim, spec.value_dim)
        earlier = state[spec.memory_elements :].view(-1, spec.channels)
        inputs = torch.cat([earlier, qkv[None]])
        earlier.copy_(inputs[1:])
        mixed = functional.silu((inputs * spec.convolution.T).sum(dim=0))

        key_width = spec.key_heads * spec.key_dim
        query, key, value = mixed.split_with_sizes([key_width, key_width, spec.value_width])
        query = self._unit_heads(query) * spec.key_dim**-0.5
        key = self._unit_heads(key)
        value = value.view(spec.value_heads, spec.value_dim)
        z, b, a = gates.split_with_sizes([spec.value_width, spec.value_heads, spec.value_heads])

        memory *= (-spec.decay_rates * functional.softplus(a + spec.step_biases)).exp()[:, None, None]
        correction = (value - torch.einsum("hkv,hk->hv", memory, key)) * b.sigmoid()[:, None]
        memory += key[:, :, None] * correction[:, None]
        result = torch.einsum("hkv,hk->hv", memory, query)
        result = functional.rms_norm(result, [spec.value_dim], spec.norm.weight, spec.norm.eps)
        return result.flatten() * functional.silu(z)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """One for each value head. Consecutive value heads share a key head."""
        spec = self.spec
        heads = x.view(spec.key_heads, spec.key_dim)
        heads = heads * (heads.square().sum(dim=1, keepdim=True) + L2_EPS).rsqrt()
        return heads.repeat_interleave(spec.value_heads // spec.key_heads, dim=0)
