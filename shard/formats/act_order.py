"""The tensor that gives each input's group, where a quantiser has taken the inputs in the order of their activity."""

from array import array

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import ITEM_SIZES
from shard.formats.base import ExpectedTensor
from shard.formats.declared import StoredModule, count_groups
from shard.formats.slices import MatrixSlice

_UNSET = -1  # compressed-tensors has written this for every input of a module without act-order


def expected_groups(matrix: MatrixSlice, suffix: str) -> ExpectedTensor:
    return ExpectedTensor(matrix.module + suffix, (matrix.inputs,), ("int32",))


def read_scattered_groups(module: StoredModule, suffix: str, group: int) -> bytes:
    """For `PackedFormat.input_groups`."""
    inputs = module.matrix.inputs
    content = module.read(suffix, inputs * ITEM_SIZES["int32"])
    if not content or content == _consecutive(inputs, group):
        return b""
    groups = set(array("i", content))
    if groups == {_UNSET}:
        return b""
    count = count_groups(inputs, group)
    if strays := groups.difference(range(count)):
        raise CheckpointError(
            f"tensor {module.matrix.module}{suffix} names group {max(strays, key=abs)}, but the scales have only "
            f"groups 0 to {count - 1}; the file is damaged, so download it again or quantise the model anew"
        )
    return content


def _consecutive(inputs: int, group: int) -> bytes:
    runs = (array("i", [index]).tobytes() * (group or inputs) for index in range(count_groups(inputs, group)))
    return b"".join(runs)[: inputs * ITEM_SIZES["int32"]]
