"""The places of tensors, which are worked out from their order in the file."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import save_file

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.safetensors_file import read_header


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write(path, entries, data_bytes):
    """Each entry is a name, type, shape and pair of offsets. Returns the offset of the data in the file."""
    header = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": offsets} for name, dtype, shape, offsets in entries
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(data_bytes))
    return 8 + len(text)


def test_each_tensor_is_found_where_the_library_wrote_it(path):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.int8, torch.bool]
    dtypes += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.complex64]
    tensors = {str(dtype): (100 * torch.rand(3, 5)).to(dtype) for dtype in dtypes}
    save_file(tensors, path, metadata={"format": "pt"})
    content = path.read_bytes()
    found = read_header(path)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert content[found[name].offset :].startswith(tensor.view(torch.uint8).numpy().tobytes())
        assert (found[name].shape, found[name].strides) == ((3, 5), (5, 1))


def test_packed_empty_and_scalar_tensors_do_not_shift_the_next(path):
    entries = [
        ("last", "BF16", [2], [11, 15]),
        ("six bits", "F6_E2M3", [4], [4, 7]),
        ("four bits", "F4", [2, 4], [0, 4]),
        ("empty", "F32", [0, 3], [7, 7]),
        ("scalar", "F32", [], [7, 11]),
    ]
    data_start = write(path, entries, 15)
    offsets = {name: stored.offset - data_start for name, stored in read_header(path).items()}
    assert offsets == {name: start for name, _, _, (start, _) in entries}


def test_a_truncated_file_says_how_many_bytes_it_should_have(path):
    data_start = write(path, [("a", "F32", [1000], [0, 4000])], 4000)
    os.truncate(path, 2000)
    with pytest.raises(CheckpointError, match=f"is truncated: it has 2,000 of {data_start + 4000:,} bytes"):
        read_header(path)
    os.truncate(path, 20)
    with pytest.raises(CheckpointError, match=f"is truncated: it has 20 of {data_start} bytes"):
        read_header(path)


@pytest.mark.parametrize(
    ("entries", "data_bytes"),
    [
        pytest.param([("a", "F32", [2], [0, 8]), ("b", "F32", [2], [4, 12])], 12, id="overlap"),
        pytest.param([("a", "F32", [1], [0, 4]), ("b", "F32", [1], [8, 12])], 12, id="gap"),
        pytest.param([("a", "F32", [3], [0, 8])], 8, id="size and shape differ"),
        pytest.param([("a", "F32", [1], [0, 4])], 5, id="bytes after the end"),
    ],
)
def test_a_file_that_breaks_the_format_is_refused(path, entries, data_bytes):
    write(path, entries, data_bytes)
    with pytest.raises(CheckpointError, match="is damaged or not a weight file"):
        read_header(path)


@pytest.mark.parametrize("content", [b"abc", b"\xff" * 100, struct.pack("<Q", 2) + b"[]"])
def test_a_file_of_another_kind_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match="is damaged or not a weight file"):
        read_header(path)
