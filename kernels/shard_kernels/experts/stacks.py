"""The experts' matrices in few large tensors, so that a device can pick among them by an index of its own."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shard_kernels.experts.definition import Experts
from shard_kernels.interface import BackendSettings
from shard_kernels.packed.weight import PackedWeight
from shard_kernels.weights import FloatWeight, Weight

ELSEWHERE = -1


@dataclass(frozen=True)
class Stack:
    """Matrices of one form, its *members*, one below the other. Each packed one begins a new panel."""

    weight: Weight
    count: int
    members: Tensor  # int32 [expert, part]: which member that matrix is, or ELSEWHERE
    orders: Tensor | None  # [member, width]: the `PackedWeight.order` of each


@dataclass(frozen=True)
class Projection:
    """For each expert, some matrices of one shape, its *parts*, whose outputs stand side by side."""

    experts: int
    parts: int
    outputs: int  # of a part
    stacks: Sequence[Stack]  # one, unless the forms differ
    biases: Tensor | None  # [expert, parts * outputs]


@dataclass(frozen=True)
class StackedExperts:
    up: Projection  # its parts are gate and up
    down: Projection
    activation: str
    top_k: int


def stack_experts(spec: Experts, settings: BackendSettings) -> StackedExperts:
    """The result refers to none of the given matrices, so their memory is freed with `spec`."""
    up = [[(each.gate, each.gate_bias), (each.up, each.up_bias)] for each in spec.experts]
    down = [[(each.down, each.down_bias)] for each in spec.experts]
    return StackedExperts(_projection(up, settings), _projection(down, settings), spec.activation, spec.top_k)


def most_tiles(pairs: int, experts: int, tile_rows: int) -> int:
    """A *pair* is a row with one of its choices, and a *tile* some pairs of one expert. No choices need more tiles."""
    chosen = min(pairs, experts)
    return chosen + (pairs - chosen) // tile_rows


def _projection(by_expert: Sequence[Sequence[tuple[Weight, Tensor | None]]], settings: BackendSettings) -> Projection:
    matrices = [matrix for parts in by_expert for matrix, _ in parts]
    biases = [bias for parts in by_expert for _, bias in parts]
    experts = len(by_expert)
    outputs = matrices[0].outputs

    by_form = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_form[_form_of(matrix)].append(index)
    stacks = []
    for indices in by_form.values():
        members = torch.full([len(matrices)], ELSEWHERE, dtype=torch.int32)
        members[indices] = torch.arange(len(indices), dtype=torch.int32)
        weight, orders = _join([matrices[index] for index in indices], settings)
        stacks.append(Stack(weight, len(indices), members.view(experts, -1).to(settings.device), orders))

    all_biases = None
    if any(bias is not None for bias in biases):
        rows = [torch.zeros(outputs) if bias is None else bias for bias in biases]
        all_biases = torch.cat([row.to(settings.device, settings.dtype) for row in rows]).view(experts, -1)
    return Projection(experts, len(by_expert[0]), outputs, stacks, all_biases)


def _form_of(matrix: Weight) -> Hashable:
    return (matrix.scheme, matrix.width, matrix.order is None) if isinstance(matrix, PackedWeight) else None


def _join(matrices: Sequence[Weight], settings: BackendSettings) -> tuple[Weight, Tensor | None]:
    floats = [each.values for each in matrices if isinstance(each, FloatWeight)]
    if floats:
        # Into a new tensor, since a concatenation of transposed views need not be contiguous.
        shape = (len(floats), *floats[0].shape)
        values = torch.empty(shape, dtype=settings.weight_dtype, device=settings.device)
        for member, matrix in zip(values, floats, strict=True):
            member.copy_(matrix)
        return FloatWeight(values.flatten(0, 1)), None

    packed = [each.to(settings.device) for each in matrices if isinstance(each, PackedWeight)]
    tensors = {name: torch.cat([each.tensors[name] for each in packed]) for name in packed[0].tensors}
    orders = tensors.pop("order").view(len(packed), -1) if "order" in tensors else None
    codes = tensors["codes"]
    return replace(packed[0].with_tensors(tensors), outputs=len(codes) * codes.shape[-1], order=None), orders
