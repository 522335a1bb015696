import gc

import psutil
import pytest
import torch

from shard.architecture.sharding import RankShare
from shard.models import conversion
from shard.models.loader import Loader
from shard.models.repack_store import RepackStore
from shard_kernels.interface import BackendSettings
from shard_kernels.packed import packing
from shard_kernels.reference import ReferenceBackend
from shard_proto.progress import Progress
from tests.support import checkpoints
from tests.support.formats import quantised
from tests.support.formats.loading import (
    IN_BFLOAT16,
    Recording,
    assert_loads_as_foretold,
    load_everything,
    open_checkpoint,
)


def test_on_their_way_to_a_device_weights_leave_the_hosts_memory_one_by_one_and_progress_is_in_bytes(smol):
    """The meta device stands in for a GPU: a tensor that has moved there takes no host memory."""
    progress = Progress()
    process = psutil.Process()
    mapped_bytes = []

    class Watched(ReferenceBackend):
        def place(self, weight):
            mapped_bytes.append(process.memory_info().shared)
            return super().place(weight)

    catalog, files = open_checkpoint(smol, progress)
    backend = Watched(BackendSettings(torch.device("meta"), torch.float32, torch.float32, 16))
    share = RankShare(rank=0, ranks=1)
    loader = Loader(catalog, share, files, backend, RepackStore(), progress)
    gc.collect()
    before = process.memory_info().shared
    assert sum(tensor.numel() for tensor in load_everything(loader, catalog.spec, share)) == 134_515_008
    largest = 2 * 49152 * 576
    assert 0.9 * largest < max(mapped_bytes) - before < 1.5 * largest
    assert progress.done == loader.total_bytes == 2 * 134_515_008


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_format_takes_the_memory_that_it_tells_the_planner(tmp_path, quantize, tied):
    assert_loads_as_foretold(checkpoints.make(tmp_path, "qwen2", tie_word_embeddings=tied), 2, quantize)


@pytest.fixture(params=["rounded", "awq"])
def packed(request, tmp_path):
    """A checkpoint whose every matrix gets packed, but for the embedding, and the value of model.quantize for that."""
    source = checkpoints.make(tmp_path / "source", "llama", **quantised.SHAPE)
    if request.param == "rounded":
        return source, "int4"
    return quantised.write(source, tmp_path, quantised.WRITERS["awq"], "_proj|lm_head")[0], "none"


def test_a_matrix_that_the_store_has_is_not_read_but_counts_as_loaded(packed, monkeypatch):
    progress = Progress()
    stored, files = open_checkpoint(packed[0], progress)
    catalog = stored.rounded(packed[1])
    share = RankShare(rank=0, ranks=1)
    loader = Loader(catalog, share, files, ReferenceBackend(IN_BFLOAT16), Recording(), progress)
    list(load_everything(loader, catalog.spec, share))

    touched = []
    view = files.view
    monkeypatch.setattr(files, "view", lambda tensor: touched.append(tensor) or view(tensor))
    progress.done = 0
    list(load_everything(loader, catalog.spec, share))
    assert progress.done == loader.total_bytes
    floats = [tensor for name, tensor in catalog.tensors.items() if "norm" in name or "embed" in name]
    assert set(touched) == set(floats)


def test_a_large_matrix_is_packed_in_slabs_that_each_show_progress(packed, monkeypatch):
    shown = []

    class Watched(Progress):
        def advance(self, done=0):
            super().advance(done)
            shown.append(self.done)

    progress = Watched()
    stored, files = open_checkpoint(packed[0], progress)
    backend = ReferenceBackend(IN_BFLOAT16)
    loader = Loader(stored.rounded(packed[1]), RankShare(0, 1), files, backend, RepackStore(), progress)
    at_once = loader.matrix("head")

    slab = 96 * at_once.inputs
    monkeypatch.setitem(packing._SLAB_WEIGHTS, "cpu", slab)
    monkeypatch.setitem(conversion._FLOATS_AT_A_TIME, "cpu", slab)
    shown.clear()
    in_slabs = loader.matrix("head")
    assert len(set(shown)) > at_once.outputs // 96
    assert all(torch.equal(tensor, in_slabs.tensors[name]) for name, tensor in at_once.tensors.items())
