import gc
import json

import psutil
import pytest
import torch

from shard.architecture.catalog import read_catalog
from shard.architecture.families import read_spec
from shard.architecture.sharding import RankShare
from shard.architecture.tensors import parameter_table, weight_bytes
from shard.formats.slices import TensorSlice
from shard.models.loader import Loader
from shard.models.mapped_files import WeightFiles
from shard.models.repack_store import open_store
from shard_kernels.interface import BackendSettings
from shard_kernels.reference import ReferenceBackend
from shard_kernels.weights import FloatWeight
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment
from tests.support import checkpoints
from tests.support.local import preflight


def open_checkpoint(folder, progress):
    model = preflight(folder).plan.model
    files = WeightFiles(model.weights, progress)
    return read_catalog(read_spec(json.loads(model.config_json)), files.paths), files


def load_everything(loader, spec, share):
    """Yields every tensor that the model would hold."""
    for key, entry in parameter_table(spec, share).items():
        if isinstance(entry, TensorSlice):
            tensor = loader.tensor(key)
            assert tensor.numel() == entry.elements
            yield tensor
            continue
        weight = loader.matrix(key)
        assert (weight.outputs, weight.inputs) == (entry.row_count, len(entry.columns))
        yield from [weight.values] if isinstance(weight, FloatWeight) else weight.tensors.values()
        if entry.has_bias:
            yield loader.bias(key)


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
    loader = Loader(catalog, share, files, backend, open_store(Assignment(), progress), progress)
    gc.collect()
    before = process.memory_info().shared
    assert sum(tensor.numel() for tensor in load_everything(loader, catalog.spec, share)) == 134_515_008
    largest = 2 * 49152 * 576
    assert 0.9 * largest < max(mapped_bytes) - before < 1.5 * largest
    assert progress.done == loader.total_bytes == 2 * 134_515_008


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_format_takes_the_memory_that_it_tells_the_planner(tmp_path, quantize, tied):
    progress = Progress()
    stored, files = open_checkpoint(checkpoints.make(tmp_path, "qwen2", tie_word_embeddings=tied), progress)
    backend = ReferenceBackend(BackendSettings(torch.device("cpu"), torch.bfloat16, torch.bfloat16, 16))
    catalog = stored.rounded(quantize)
    share = RankShare(rank=1, ranks=2, cut_unit=catalog.cut_unit)
    loader = Loader(catalog, share, files, backend, open_store(Assignment(), progress), progress)
    loaded_bytes = sum(tensor.nbytes for tensor in load_everything(loader, catalog.spec, share))
    assert loaded_bytes == weight_bytes(catalog.spec, share, catalog.formats, float_size=2)
    assert progress.done == loader.total_bytes
