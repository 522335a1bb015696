"""Each quantised type, packed, has the weights that the gguf library reads from it."""

import gguf
import numpy as np
import pytest
import torch

from shard.formats.gguf import BLOCK_TYPES, GgufBlocks
from shard.formats.slices import MatrixSlice
from shard.models.conversion import Conversion

OUTPUTS = 48
INPUTS = 768
# For each block. Most are for multipliers, each of which has a whole byte once it is packed.
EXTRA_BYTES = {"Q2_K": 17, "Q3_K": 4, "Q4_K": 4, "Q5_K": 5, "Q5_1": 1, "IQ4_XS": 2, "MXFP4": 1, "TQ1_0": 12}


def any_blocks(kind):
    """Every bit is random, but blocks with a scale that is not finite are drawn again."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type]
    count = OUTPUTS * INPUTS // weights
    blocks = np.random.default_rng(0).integers(0, 256, (2 * count, size), dtype=np.uint8)
    if kind == "NVFP4":
        blocks[:, :4] &= 0x7F  # its scales have seven bits
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, ggml_type)).all(axis=1)
    stored = blocks[is_finite][:count].reshape(OUTPUTS, -1)
    return torch.from_numpy(stored), torch.from_numpy(gguf.dequantize(stored, ggml_type)).float()


def load(weight_format, rows, columns, **tensors):
    matrix = MatrixSlice("m", OUTPUTS, INPUTS, rows, columns)
    assert {name: each.shape for name, each in weight_format.stored_tensors(matrix).items()} == {
        name: tuple(each.shape) for name, each in tensors.items()
    }
    packed = Conversion(matrix, tensors, torch.device("cpu"), lambda _: None).to_packed(weight_format)
    assert sum(each.nbytes for each in packed.tensors.values()) == weight_format.loaded_bytes(matrix, 4)
    return packed.decode_rows(torch.arange(matrix.row_count))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize("columns", [range(INPUTS), range(288, 592)], ids=["whole", "cut inside blocks"])
def test_the_weights_are_exactly_those_of_the_library(kind, columns):
    stored, expected = any_blocks(kind)
    weights = load(GgufBlocks(kind), (range(OUTPUTS),), columns, weight=stored)
    assert torch.equal(weights, expected[:, columns.start : columns.stop])


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_packed_block_takes_its_bytes_in_the_file_and_a_few_more(kind):
    matrix = MatrixSlice("m", 32, 4096, (range(32),), range(4096))
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = 32 * 4096 // weights
    assert GgufBlocks(kind).loaded_bytes(matrix, 4) // blocks == size + EXTRA_BYTES.get(kind, 0)


def test_rows_in_pairs_become_halves_even_in_part_of_a_head():
    stored, expected = any_blocks("Q4_K")
    weights = load(GgufBlocks("Q4_K", paired_rows=6), (range(4, 14),), range(INPUTS), weight=stored)
    assert torch.equal(weights, expected[[3, 5, 6, 8, 10, 7, 9, 11, 12, 14]])


def test_nvfp4_is_multiplied_with_the_scale_of_its_matrix():
    stored, expected = any_blocks("NVFP4")
    weight_format = GgufBlocks("NVFP4", has_scale=True)
    weights = load(weight_format, (range(OUTPUTS),), range(INPUTS), weight=stored, scale=torch.tensor([0.3]))
    assert torch.equal(weights, expected * 0.3)
