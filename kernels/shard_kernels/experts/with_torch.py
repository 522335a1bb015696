"""Products with the chosen experts where there is neither Triton nor C++."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shard_kernels.experts.definition import Choices
from shard_kernels.experts.stacks import ELSEWHERE, Projection, Stack, StackedExperts, most_tiles
from shard_kernels.interface import BackendSettings, LinearOp
from shard_kernels.torch_matrix import TorchMatrix
from shard_kernels.weights import FloatWeight

_SLAB_ELEMENTS = 1 << 25  # of the matrices that are copied out at a time
_LEAST_TILE_ROWS = 16  # with fewer, a product takes as long as reading its matrix anyway


def multiply_on_the_host(experts: Sequence[LinearOp], x: Tensor, choices: Choices) -> Tensor:
    """For the CPU, where reading the choices costs nothing. Each expert's matrices stay where they are."""
    top_k = choices.experts.shape[1]
    sorted_experts, pairs = choices.experts.flatten().sort(stable=True)
    chosen, counts = torch.unique_consecutive(sorted_experts, return_counts=True)
    inputs = x[pairs // top_k].split_with_sizes(counts.tolist())
    results = x.new_empty(len(pairs), x.shape[1])
    results[pairs] = torch.cat([experts[expert](rows) for expert, rows in zip(chosen.tolist(), inputs, strict=True)])
    return _weighted_sum(results, choices)


def _weighted_sum(results: Tensor, choices: Choices) -> Tensor:
    by_row = results.view(*choices.weights.shape, -1)
    return (by_row * choices.weights[:, :, None]).sum(dim=1).to(results.dtype)


class _Tiles(NamedTuple):
    experts: Tensor  # [tile]; a tile that is not needed has one of the chosen experts too
    rows: Tensor  # [tile, row of the tile]: the row of the input
    places: Tensor  # [pair]: where it is among the rows of all tiles


class TiledExperts:
    """Copies out each tile's matrices for one batched product.

    Every shape follows from the number of rows, so the host never waits for the choices.
    """

    def __init__(
        self, experts: StackedExperts, gate: Callable[[str, Tensor], Tensor], settings: BackendSettings
    ) -> None:
        self._experts = experts
        self._gate = gate
        self._product_dtype = settings.coarsest_dtype

    def __call__(self, x: Tensor, choices: Choices) -> Tensor:
        experts = self._experts
        tiles = _tiles_of(choices.experts, experts.up.experts)
        hidden = self._project(experts.up, x[tiles.rows], tiles.experts)
        results = self._project(experts.down, self._gate(experts.activation, hidden), tiles.experts)
        return _weighted_sum(results.flatten(0, 1).index_select(0, tiles.places), choices)

    def _project(self, projection: Projection, x: Tensor, experts: Tensor) -> Tensor:
        """From [tile, row, inputs] to [tile, row, parts * outputs]."""
        tiles, rows, inputs = x.shape
        for_each_part = x.to(self._product_dtype)[:, None].expand(-1, projection.parts, -1, -1).flatten(0, 1)
        out = x.new_empty(len(for_each_part), rows, projection.outputs)
        slab_matrices = max(1, _SLAB_ELEMENTS // (projection.outputs * inputs))
        for stack in projection.stacks:
            all_members = stack.members.index_select(0, experts).flatten()
            for start in range(0, len(out), slab_matrices):
                slab = slice(start, start + slab_matrices)
                members = all_members[slab]
                product = _multiply(stack, members.clamp(min=0), for_each_part[slab])[:, :, : projection.outputs]
                if len(projection.stacks) > 1:
                    product = out[slab].where((members == ELSEWHERE)[:, None, None], product)
                out[slab] = product
        out = out.view(tiles, projection.parts, rows, -1).transpose(1, 2).flatten(2)
        return out if projection.biases is None else out + projection.biases.index_select(0, experts)[:, None]


def _tiles_of(choices: Tensor, expert_count: int) -> _Tiles:
    top_k = choices.shape[1]
    experts = choices.flatten()
    counting = torch.arange(len(experts), device=experts.device)
    if len(experts) <= expert_count:  # there might be as many tiles as pairs anyway
        return _Tiles(experts, (counting // top_k)[:, None], counting)

    tile_rows = max(_LEAST_TILE_ROWS, len(experts) // expert_count)
    tiles = most_tiles(len(experts), expert_count, tile_rows)
    sorted_experts, pairs = experts.sort(stable=True)
    row_of_tile = (counting - torch.searchsorted(sorted_experts, sorted_experts)) % tile_rows
    tile = (row_of_tile == 0).cumsum(0) - 1
    places = tile * tile_rows + row_of_tile
    return _Tiles(
        experts=sorted_experts[:1].repeat(tiles).scatter_(0, tile, sorted_experts),
        rows=pairs.new_zeros(tiles * tile_rows).scatter_(0, places, pairs // top_k).view(tiles, tile_rows),
        places=torch.empty_like(places).scatter_(0, pairs, places),
    )


def _multiply(stack: Stack, members: Tensor, x: Tensor) -> Tensor:
    """Each [row, inputs] of x with its member. A packed one gives whole panels of outputs."""

    def pick(tensor: Tensor) -> Tensor:
        as_stored = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # old cards have no kernels for FP8
        picked = torch.unflatten(as_stored, 0, (stack.count, -1)).index_select(0, members)
        return picked.flatten(0, 1).view(tensor.dtype)

    weight = stack.weight
    if isinstance(weight, FloatWeight):
        return torch.bmm(x, pick(weight.values).to(x.dtype).view(len(x), -1, weight.inputs).mT)

    if stack.orders is None:
        x = weight.arrange(x)
    else:
        orders = stack.orders.index_select(0, members).long()
        x = functional.pad(x, (0, 1)).gather(2, orders[:, None].expand(-1, x.shape[1], -1))
    picked = weight.with_tensors({name: pick(tensor) for name, tensor in weight.tensors.items()})
    columns = TorchMatrix(picked).unpack(slice(None), x.dtype)
    return torch.bmm(x, columns.view(weight.width, len(x), -1).transpose(0, 1))
