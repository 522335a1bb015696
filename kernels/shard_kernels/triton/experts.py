"""The choice of experts and the products with them, as launches of Triton kernels. The host reads no choice."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from shard_kernels.experts.definition import Choices, Router
from shard_kernels.experts.stacks import Projection, Stack, StackedExperts, most_tiles
from shard_kernels.triton import expert_kernels
from shard_kernels.triton.packed import kernel_scheme, kernel_tensors
from shard_kernels.weights import FloatWeight


class _Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int


_SMALL_TILE = _Tile(16, 64, 128, warps=4)
_LARGE_TILE = _Tile(64, 128, 64, warps=8)  # with fewer warps, registers spill
_LEAST_EXPERT_BLOCK = 512  # so that the self-test's few experts compile the kernels that a model's many take
_SORT_BLOCK = 1024
_SUM_BLOCK = 512


def choose_experts(router: Router, x: Tensor) -> Choices:
    logits = functional.linear(x.float(), router.weight, router.bias)
    groups = router.groups if router.top_groups < router.groups else 1
    group_size = len(router.weight) // groups
    choices = Choices(logits.new_empty(len(x), router.top_k, dtype=torch.int32), logits.new_empty(len(x), router.top_k))
    expert_kernels.choose_experts[(len(x),)](
        logits,
        router.choice_bias,
        router.scales,
        *choices,
        GROUPS=groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=router.top_groups,
        TOP_K=router.top_k,
        SOFTMAX=router.scoring == "softmax",
        RENORMALIZES=router.renormalizes,
        BLOCK_G=next_power_of_2(groups),
        BLOCK_E=next_power_of_2(group_size),
        BLOCK_K=next_power_of_2(router.top_k),
        num_warps=1,
    )
    return choices


class _SortedPairs(NamedTuple):
    pairs: Tensor
    ranges: Tensor


class TritonExperts:
    def __init__(self, experts: StackedExperts, gate: Callable[[str, Tensor], Tensor]) -> None:
        self._experts = experts
        self._gate = gate

    @property
    def kind(self) -> Hashable:
        """Layers of one kind launch the same kernels."""
        experts = self._experts
        forms = [
            (each.experts, each.outputs, each.biases is None, _weight_arguments(stack)["SCHEME"], stack.orders is None)
            for each in (experts.up, experts.down)
            for stack in each.stacks
        ]
        return experts.activation, *forms

    @property
    def rows_of_each_path(self) -> list[int]:
        return [1, _SMALL_TILE.rows * self._experts.up.experts // self._experts.top_k + 1]

    def __call__(self, x: Tensor, choices: Choices) -> Tensor:
        experts = self._experts
        rows, top_k = choices.experts.shape
        chosen = choices.experts.contiguous()
        by_expert = _SortedPairs(chosen.new_empty(rows * top_k), chosen.new_empty(experts.up.experts, 2))
        expert_kernels.sort_pairs[(experts.up.experts,)](chosen, *by_expert, rows * top_k, BLOCK=_SORT_BLOCK)

        hidden = self._gate(experts.activation, _project(experts.up, x.contiguous(), by_expert))
        results = _project(experts.down, hidden, by_expert)
        width = experts.down.outputs
        out = x.new_empty(rows, width)
        expert_kernels.sum_choices[(rows, cdiv(width, _SUM_BLOCK))](
            results, choices.weights.contiguous(), out, top_k, width, BLOCK=_SUM_BLOCK
        )
        return out


def _project(projection: Projection, x: Tensor, by_expert: _SortedPairs) -> Tensor:
    """x has a row for each pair, or one for all pairs of a row. The result has one for each pair."""
    pairs = len(by_expert.pairs)
    tile = _SMALL_TILE if pairs <= _SMALL_TILE.rows * projection.experts else _LARGE_TILE
    grid = (most_tiles(pairs, projection.experts, tile.rows), cdiv(projection.outputs, tile.outputs), projection.parts)
    out = x.new_empty(pairs, projection.parts * projection.outputs)
    for stack in projection.stacks:
        expert_kernels.expert_product[grid](
            x,
            out,
            *by_expert,
            stack.members,
            stack.orders,
            biases=projection.biases,
            experts=projection.experts,
            pairs_per_row=pairs // len(x),
            inputs=x.shape[1],
            outputs=projection.outputs,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.outputs,
            BLOCK_K=tile.inputs,
            BLOCK_E=max(_LEAST_EXPERT_BLOCK, next_power_of_2(projection.experts)),
            num_warps=tile.warps,
            **_weight_arguments(stack),
        )
    return out


def _weight_arguments(stack: Stack) -> dict[str, Any]:
    weight = stack.weight
    if isinstance(weight, FloatWeight):
        return {"tensors": weight.values, "runs": 0, "SCHEME": None}
    return {"tensors": kernel_tensors(weight), "runs": weight.codes.shape[1], "SCHEME": kernel_scheme(weight.scheme)}
