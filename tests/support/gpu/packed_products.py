"""Checks of packed products against decoded matrices. They serve torch, Triton's interpreter and real GPUs."""

from dataclasses import replace

import torch

from shard_kernels.interface import Linear
from shard_kernels.packed.trial import pack_whole, random_quantised
from tests.support.formats.schemes import SCHEMES

ROWS_OF_EACH_PATH = (3, 17, 70, 257)
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random_matrix(scheme, outputs, inputs):
    return random_quantised(scheme, outputs, inputs, torch.Generator().manual_seed(inputs))


def decoded(weight):
    return weight.decode_panels(slice(None))[: weight.outputs]


def assert_multiplies(backend, weight, all_rows):
    settings = backend.settings
    product = backend.linear(Linear([weight]))
    for rows in all_rows:
        x = (torch.randn(rows, weight.inputs, generator=torch.Generator().manual_seed(rows)) / 8).to(settings.dtype)
        expected = weight.arrange(x).double() @ decoded(weight).double().T
        result = product(x.to(settings.device))
        assert (result.dtype, result.shape, result.is_contiguous()) == (settings.dtype, expected.shape, True)
        error = (result.cpu() - expected).abs().max() / expected.abs().max()
        assert error < _TOLERANCE[settings.coarsest_dtype], (weight.scheme, rows, error)


def check_scheme(backend, scheme, all_rows=ROWS_OF_EACH_PATH):
    """The sizes leave a remainder in every tile, panel and group, and are enough to be split by inputs."""
    weight = pack_whole(random_matrix(scheme, 70, 600))
    assert_multiplies(backend, weight, all_rows)
    indices = torch.tensor([69, 0, 33, 33, 31])
    rows = backend.embedding(weight.to(backend.settings.device))(indices.to(backend.settings.device))
    torch.testing.assert_close(rows.cpu(), decoded(weight)[indices, :600].to(backend.settings.dtype))


def check_cuts_and_orders(backend, all_rows=ROWS_OF_EACH_PATH):
    matrix = random_matrix(SCHEMES["zeros"], 33, 384)
    scattered = replace(matrix, groups=torch.randperm(384, generator=torch.Generator().manual_seed(0)) // 128)
    assert_multiplies(backend, pack_whole(scattered), all_rows)
    assert_multiplies(backend, pack_whole(random_matrix(SCHEMES["Q4_K"], 33, 512), range(200, 301)), all_rows)
    assert_multiplies(backend, pack_whole(random_matrix(replace(matrix.scheme, group=48), 33, 200)), all_rows)


def check_extreme_factors(backend, all_rows=(3, 257)):
    """The weights fit float16, but their scales do not, or their levels times their scales."""
    for name, scale, row_scale in (("fp8", 2.0**-11, None), ("fp8", 2.0**20, 2.0**-20), ("nvfp4", 256.0, 2.0**-21)):
        matrix = random_matrix(replace(SCHEMES[name], has_row_scales=bool(row_scale)), 32, 128)
        matrix = replace(matrix, scales=(matrix.scales.float() * scale).to(matrix.scales.dtype))
        if row_scale:
            matrix = replace(matrix, row_scales=matrix.row_scales * row_scale)
        else:  # only the largest levels, or the weights themselves would be too small
            matrix = replace(matrix, codes=matrix.codes & 0x83 | 0x78)
        assert_multiplies(backend, pack_whole(matrix), all_rows)


def check_every_fp8_code(backend):
    """As a level and as a scale, with the subnormal ones. The results are exact in every type."""
    finite = torch.arange(256).to(torch.uint8)
    finite[[0x7F, 0xFF]] = 0
    as_levels = replace(random_matrix(SCHEMES["fp8"], 1, 256), codes=finite[None], scales=torch.ones(1, 2))
    as_scales = replace(
        random_matrix(SCHEMES["nvfp4"], 1, 4096),
        scales=finite[None].view(torch.float8_e4m3fn),
        row_scales=torch.ones(1, 1),
    )
    settings = backend.settings
    for weight in map(pack_whole, (as_levels, as_scales)):
        row = backend.embedding(weight.to(settings.device))(torch.zeros(1, dtype=torch.int64, device=settings.device))
        assert torch.equal(row.cpu().float(), decoded(weight))
