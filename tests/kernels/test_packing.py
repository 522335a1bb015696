"""Packing and decoding, against the formula written out for each weight."""

from dataclasses import replace

import pytest
import torch

from shard_kernels.packed.rounding import round_matrix
from shard_kernels.packed.scheme import INT4, INT6, INT8
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.packed.weight import stack
from tests.support.formats.schemes import SCHEMES

CPU = torch.device("cpu")


def by_the_formula(matrix):
    scheme = matrix.scheme
    inputs = torch.arange(matrix.codes.shape[1])
    groups = inputs // (scheme.group or len(inputs)) if matrix.groups is None else matrix.groups
    blocks = inputs // (scheme.block or 1)

    def each(tensor, index, default):
        return default if tensor is None else tensor.double()[:, index]

    levels = matrix.codes.double() - 2 ** (scheme.bits - 1)
    if scheme.table:
        levels = torch.tensor(scheme.table).double()[matrix.codes.long()]
    if scheme.is_fp8:
        levels = matrix.codes.view(torch.float8_e4m3fn).double()
    steps = each(matrix.scales, groups, 1) * each(matrix.multipliers, blocks, 1)
    minimums = each(matrix.minimums, groups, 0) * each(matrix.minimum_multipliers, blocks, 1)
    return (each(matrix.row_scales, [0], 1) * (steps * (levels - each(matrix.zeros, groups, 0)) - minimums)).float()


def as_floats(weight):
    return (weight.decode_panels(slice(None)) @ weight.arrange(torch.eye(weight.inputs)).T)[: weight.outputs]


def draw(name, outputs=37, inputs=512):
    return random_quantised(SCHEMES[name], outputs, inputs, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(
    "columns", [range(512), range(256, 512), range(192, 400), range(48, 99), range(20, 340)], ids=str
)
def test_any_cut_keeps_every_weight(name, columns):
    matrix = draw(name)
    weight = pack_whole(matrix, columns)
    torch.testing.assert_close(as_floats(weight), by_the_formula(matrix)[:, columns.start : columns.stop])
    assert weight.scheme == matrix.scheme.for_cut(columns)
    packed_bytes = sum(tensor.nbytes for name, tensor in weight.tensors.items() if name != "order")
    assert packed_bytes == weight.scheme.packed_bytes(37, weight.width)


@pytest.mark.parametrize(("columns", "group"), [(range(512), 128), (range(100, 300), 16)])
def test_scattered_groups_are_gathered(columns, group):
    matrix = replace(draw("zeros"), groups=torch.randperm(512) // 128)
    weight = pack_whole(matrix, columns)
    torch.testing.assert_close(as_floats(weight), by_the_formula(matrix)[:, columns.start : columns.stop])
    assert weight.scheme.group == group


@pytest.mark.parametrize("name", SCHEMES)
def test_rows_are_looked_up_across_slabs(name):
    matrix = draw(name, outputs=1100, inputs=528)
    rows = torch.tensor([1099, 0, 33, 1030])
    torch.testing.assert_close(pack_whole(matrix).decode_rows(rows), by_the_formula(matrix)[rows])


def test_only_alike_matrices_of_whole_panels_are_stacked():
    whole = pack_whole(draw("zeros", 64))
    ragged = pack_whole(draw("zeros", 37))
    torch.testing.assert_close(as_floats(stack([whole, ragged])), torch.cat([as_floats(whole), as_floats(ragged)]))
    assert stack([ragged, whole]) is None
    assert stack([whole, pack_whole(draw("int8"))]) is None
    assert stack([whole, pack_whole(replace(draw("zeros"), groups=torch.randperm(512) // 128))]) is None


@pytest.mark.parametrize(("scheme", "most_error"), [(INT8, 0.009), (INT6, 0.024), (INT4, 0.079)], ids=str)
def test_rounding_loses_no_more_than_its_width_must(scheme, most_error):
    floats = torch.randn(70, 1000, generator=torch.Generator().manual_seed(0))
    floats[3] = 0
    rounded = as_floats(round_matrix(floats, scheme, CPU))
    assert (rounded - floats).norm() / floats.norm() < most_error
    assert rounded[3].abs().max() < 1e-12


@pytest.mark.parametrize("scheme", [INT8, INT6, INT4], ids=str)
def test_rounding_does_not_hide_a_nan(scheme):
    floats = torch.ones(2, 64)
    floats[1, 5] = torch.nan
    assert round_matrix(floats, scheme, CPU).decode_rows(torch.arange(2)).isnan().any(dim=1).tolist() == [False, True]
