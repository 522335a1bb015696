import gc
import json

import psutil
import torch

from shard.architecture.catalog import read_catalog
from shard.architecture.families import read_spec
from shard.architecture.sharding import rank_shares
from shard.architecture.tensors import tensor_slices
from shard.models.loader import Loader
from shard.models.mapped_files import WeightFiles
from shard_kernels.interface import BackendSettings
from shard_kernels.reference import ReferenceBackend
from shard_proto.progress import Progress
from tests.support.local import preflight


def test_on_their_way_to_a_device_weights_leave_the_hosts_memory_one_by_one_and_progress_is_in_bytes(smol):
    """The meta device stands in for a GPU: a tensor that has moved there takes no host memory."""
    model, progress, process, held = preflight(smol).plan.model, Progress(), psutil.Process(), []

    class Watched(ReferenceBackend):
        def place(self, weight):
            held.append(process.memory_info().shared)
            return super().place(weight)

    files = WeightFiles(model.weights, progress)
    catalog = read_catalog(read_spec(json.loads(model.config_json)), files.paths)
    backend, (share,) = (
        Watched(BackendSettings(torch.device("meta"), torch.float32, torch.float32, 16)),
        rank_shares(catalog.spec, 1),
    )
    loader = Loader(catalog, share, files, backend, int8=False)
    gc.collect()
    before = process.memory_info().shared
    assert all(loader[key].numel() == cut.elements for key, cut in tensor_slices(catalog.spec, share).items())
    largest = 2 * 49152 * 576
    assert 0.9 * largest < max(held) - before < 1.5 * largest
    assert progress.done == loader.total_bytes == 2 * 134_515_008
