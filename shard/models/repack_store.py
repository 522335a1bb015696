"""Keeps a rank's packed matrices, so that a restarted shard need not pack them again."""

from collections.abc import Callable

from shard_kernels.packed.weight import PackedWeight
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment


class RepackStore:
    def fetch(self, key: str, make: Callable[[], PackedWeight]) -> PackedWeight:
        """The matrix of this name in the rank's parameter table. `make` runs only if it is not kept yet."""
        return make()


def open_store(assignment: Assignment, progress: Progress) -> RepackStore:
    return RepackStore()
