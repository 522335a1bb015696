"""Random routers and experts, for the self-test and the tests."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shard_kernels.experts.definition import Choices, Expert, Router, choose_experts
from shard_kernels.packed.scheme import Scheme
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.weights import FloatWeight, Weight

_NUDGE = 1e-4  # of a logit against its neighbour's; far more than rounding does


def random_router(like: Router, inputs: int, generator: torch.Generator) -> Router:
    """It has as many experts, and the same options."""
    experts = len(like.weight)

    def vector(present: Tensor | None, low: float, high: float) -> Tensor | None:
        return None if present is None else low + (high - low) * torch.rand(experts, generator=generator)

    return replace(
        like,
        weight=torch.randint(-8, 9, (experts, inputs), generator=generator) / 64,
        bias=vector(like.bias, -1, 1),
        choice_bias=vector(like.choice_bias, -0.2, 0.2),
        scales=vector(like.scales, 1, 2),
    )


def rows_without_near_ties(router: Router, x: Tensor) -> Tensor:
    """Those for which rounding cannot decide which experts are chosen."""
    nudges = _NUDGE * torch.arange(len(router.weight))
    bias = 0 if router.bias is None else router.bias
    one, other = (choose_experts(replace(router, bias=bias + each), x).experts for each in (nudges, -nudges))
    return x[(one.sort().values == other.sort().values).all(dim=1)]


def random_experts(
    schemes: Sequence[Scheme | None], width: int, size: int, generator: torch.Generator, *, has_biases: bool
) -> list[Expert]:
    """One for each scheme. `size` is that of its hidden layer."""
    shapes = ((size, width), (size, width), (width, size))
    experts = []
    for scheme in schemes:
        gate, up, down = (random_matrix(scheme, *shape, generator) for shape in shapes)
        biases = [torch.randint(-64, 64, [outputs], generator=generator) / 8 for outputs, _ in shapes]
        experts.append(Expert(gate, up, down, *(biases if has_biases else ())))
    return experts


def random_matrix(scheme: Scheme | None, outputs: int, inputs: int, generator: torch.Generator) -> Weight:
    """Without a scheme it has floats that are exact in every type. It keeps the size of what it multiplies, roughly."""
    if scheme is None:
        return FloatWeight((torch.randint(-64, 64, (outputs, inputs), generator=generator) / 512).bfloat16())
    matrix = random_quantised(scheme, outputs, inputs, generator)
    if matrix.row_scales is not None:
        shrink = 128 if scheme.scale_type == "float8_e4m3fn" else 8
        return pack_whole(replace(matrix, row_scales=matrix.row_scales / shrink))
    if scheme.scale_type == "float8_e4m3fn":  # such scales cannot be small
        return pack_whole(matrix)
    minimums = None if matrix.minimums is None else matrix.minimums / 8
    return pack_whole(replace(matrix, scales=matrix.scales / 8, minimums=minimums))


def random_choices(rows: int, experts: int, top_k: int, generator: torch.Generator) -> Choices:
    """Later experts are chosen more often."""
    merits = torch.rand(rows, experts, generator=generator) + torch.linspace(0, 0.5, experts)
    return Choices(merits.topk(top_k).indices.int(), torch.rand(rows, top_k, generator=generator))
