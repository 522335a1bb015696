"""A checkpoint's catalog and loader, without a model around them."""

import json

import torch

from shard.architecture.catalog import read_catalog
from shard.architecture.families import read_spec
from shard.architecture.sharding import rank_shares
from shard.architecture.tensors import WeightSizes, matrices_of, parameter_table
from shard.formats.base import PackedFormat
from shard.formats.slices import TensorSlice
from shard.models.loader import Loader
from shard.models.mapped_files import WeightFiles
from shard.models.repack_store import RepackStore
from shard_kernels.interface import BackendSettings
from shard_kernels.reference import ReferenceBackend
from shard_kernels.weights import FloatWeight
from shard_proto.progress import Progress
from tests.support.local import preflight

IN_BFLOAT16 = BackendSettings(torch.device("cpu"), torch.bfloat16, torch.bfloat16, 16)


def open_checkpoint(folder, progress):
    checked = preflight(folder)
    assert not checked.problems
    files = WeightFiles(checked.plan.model.weights, progress)
    return read_catalog(read_spec(json.loads(checked.plan.model.config_json)), files.paths), files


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


class Recording(RepackStore):
    def __init__(self):
        self.kept = {}

    def fetch(self, key, make):
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]


def assert_loads_as_foretold(folder, ranks, quantize="none"):
    """Each rank has the bytes that the planner counts and the schemes that are self-tested, and its progress ends."""
    progress = Progress()
    stored, files = open_checkpoint(folder, progress)
    catalog = stored.rounded(quantize)
    for share in rank_shares(ranks, catalog.cut_unit):
        store = Recording()
        loader = Loader(catalog, share, files, ReferenceBackend(IN_BFLOAT16), store, progress)
        progress.done = 0
        loaded_bytes = sum(tensor.nbytes for tensor in load_everything(loader, catalog.spec, share))
        assert loaded_bytes == WeightSizes(catalog.spec, catalog.formats).on_rank(share, float_size=2)
        assert progress.done == loader.total_bytes
        formats = [(catalog.format_of(each), each) for each in matrices_of(parameter_table(catalog.spec, share))]
        foretold = [each.packed_scheme(matrix) for each, matrix in formats if isinstance(each, PackedFormat)]
        assert [weight.scheme for weight in store.kept.values()] == foretold
