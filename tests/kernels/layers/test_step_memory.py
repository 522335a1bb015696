"""A GPU's cache gets the memory that the warm-up's steps leave, so no other step may need much more than those."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shard_kernels import self_test
from shard_kernels.interface import Attention, BackendSettings
from shard_kernels.page_table import PageTable, Spans
from shard_kernels.recurrent.trial import random_delta_net

META = torch.device("meta")
SETTINGS = BackendSettings(META, torch.float16, torch.float16, 16)
CONTEXT = 1 << 17


class PeakMemory(TorchDispatchMode):
    """Of the tensors that are made while it is entered."""

    def __init__(self):
        super().__init__()
        self._live = {}
        self.bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        given = {each.untyped_storage()._cdata for each in tree_leaves(arguments) if torch.is_tensor(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if storage._cdata not in given and storage._cdata not in self._live:
                self._live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, storage._cdata)
        self.bytes = max(self.bytes, sum(self._live.values()))
        return result


def peak(backend, operation, widths, starts, lengths):
    spans = Spans(PageTable(len(starts), CONTEXT // 16, 16, META), range(len(starts)), starts, lengths)
    inputs = [torch.empty(sum(lengths), width, dtype=torch.float16, device=META) for width in widths]
    with PeakMemory() as memory:
        operation(*inputs, backend.begin(spans))
    return memory.bytes


def test_many_short_prompts_in_a_recurrent_layer():
    backend = self_test.create_backend("sdpa", SETTINGS)
    spec = random_delta_net(16, 48, 128, 128, 4, torch.Generator())
    operation = backend.delta_net(spec)
    operation.allocate(32)
    widths = (spec.channels, spec.value_width + 2 * spec.value_heads)
    warm_up = peak(backend, operation, widths, [0, 0], [256, 1792])
    assert peak(backend, operation, widths, [0] * 31, [65] * 31) <= warm_up


def test_a_whole_step_at_the_end_of_the_context():
    backend = self_test.create_backend("sdpa", SETTINGS)
    spec = Attention(heads=2, kv_heads=2, head_dim=64, scale=1)
    operation = backend.attention(spec)
    operation.allocate(1)
    warm_up = peak(backend, operation, [spec.qkv_width], [CONTEXT - 256, 0], [256, 1792])
    assert peak(backend, operation, [spec.qkv_width], [CONTEXT - 2048], [2048]) <= 1.2 * warm_up
