"""Keeps a rank's packed matrices, so that a restarted shard need not pack them again.

They lie in a file that the supervisor holds in memory. Any shard adds what it finds missing, and uses the mapped copy,
so all replicas share one. The supervisor sees to it that a file serves only one set of weights and settings.
"""

import json
import logging
import os
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch

from shard.checkpoint.identity import have_same_bytes, identify, is_untouched
from shard.models.record_file import ALIGNMENT, RecordFile
from shard_kernels.packed.scheme import Scheme, round_up
from shard_kernels.packed.weight import PackedWeight
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment, FileIdentity

log = logging.getLogger(__name__)


class RepackStore:
    """This one keeps nothing. A GPU packs quickly, and a copy on the host would take as much memory as the model."""

    def fetch(self, key: str, make: Callable[[], PackedWeight]) -> PackedWeight:
        """The matrix of this name in the rank's parameter table. `make` runs only if it is not kept yet."""
        return make()


def open_store(assignment: Assignment, progress: Progress) -> RepackStore:
    if not assignment.repack_file:
        return RepackStore()
    return _SharedStore(assignment.repack_file, assignment.plan.model.weights, progress)


class _SharedStore(RepackStore):
    def __init__(self, path: str, sources: Iterable[FileIdentity], progress: Progress) -> None:
        self._path = path
        self._sources = list(sources)
        self._sources_have_changed = False
        self._progress = progress
        self._file: RecordFile | None = None  # a model of float weights never opens it
        self._kept: dict[str, tuple[dict[str, Any], int]] = {}  # by key: a description, and where its tensors start
        self._has_warned = False

    def fetch(self, key: str, make: Callable[[], PackedWeight]) -> PackedWeight:
        self._progress.advance()
        try:
            if self._file is None:
                self._file = RecordFile(self._path, self._progress)
            file = self._file
            if key not in self._kept:
                self._catch_up(file)
        except OSError as error:
            self._warn(error)
            return make()
        if key not in self._kept:
            self._check_touched_sources()
            weight = make()
            if not self._keep(file, key, weight):
                return weight
        return _view(file, *self._kept[key])

    def _keep(self, file: RecordFile, key: str, weight: PackedWeight) -> bool:
        # A matrix that was read while its file had other bytes must not outlive this shard: the old ones may come back.
        if self._sources_have_changed or not all(map(_is_untouched, self._sources)):
            return False
        try:
            with file.locked():
                self._catch_up(file)
                if key not in self._kept:  # another replica may have been quicker
                    file.append(_describe(key, weight), [_bytes_of(tensor) for tensor in weight.tensors.values()])
            self._catch_up(file)
        except OSError as error:
            self._warn(error)
        return key in self._kept

    def _catch_up(self, file: RecordFile) -> None:
        for record in file.read_new():
            description = json.loads(record.description)
            self._kept[description["key"]] = (description, record.start)

    def _check_touched_sources(self) -> None:
        """A file that was only touched, or restored with the same bytes, is as good as before."""
        for index, known in enumerate(self._sources):
            if self._sources_have_changed or _is_untouched(known):
                continue
            try:
                with open(known.path, "rb") as file:
                    self._sources[index] = identify(known.path, file.fileno(), known.stride, self._progress.advance)
                self._sources_have_changed = not have_same_bytes([known], [self._sources[index]])
            except OSError:
                self._sources_have_changed = True

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            log.warning("packed weights cannot be kept, so a restart packs them again", extra={"reason": str(error)})
        self._has_warned = True


def _is_untouched(known: FileIdentity) -> bool:
    try:
        return is_untouched(known, os.stat(known.path))
    except OSError:
        return False


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def _describe(key: str, weight: PackedWeight) -> bytes:
    tensors = [(name, str(each.dtype).removeprefix("torch."), each.shape) for name, each in weight.tensors.items()]
    shape = (weight.outputs, weight.inputs)
    return json.dumps({"key": key, "scheme": vars(weight.scheme), "shape": shape, "tensors": tensors}).encode()


def _view(file: RecordFile, description: dict[str, Any], start: int) -> PackedWeight:
    tensors = {}
    for name, type_name, shape in description["tensors"]:
        flat = torch.frombuffer(file.memory, dtype=getattr(torch, type_name), count=prod(shape), offset=start)
        tensors[name] = flat.view(shape)
        start += round_up(flat.nbytes, ALIGNMENT)
    fields = description["scheme"]
    scheme = Scheme(**fields | {"table": tuple(fields["table"])})
    outputs, inputs = description["shape"]
    return PackedWeight(scheme, outputs, inputs, **tensors)
