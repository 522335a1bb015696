"""The memory files in which shards on a CPU keep their packed matrices, one for each rank."""

from contextlib import suppress

from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.processes.reactor import Reactor
from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.inference_pb2 import Incident

_CAUSES_OF_DAMAGED_DATA = (Cause.SEGFAULT, Cause.BUS_ERROR, Cause.ABORTED, Cause.EXCEPTION)
_PHASES_OF_FIRST_USE = (Phase.LOADING.label, Phase.WARMING_UP.label)
_SUSPICIOUS_FAILURE = 3  # in a row. A shard that has warmed up has read every matrix once without harm.


class RepackFiles:
    """Each generation has descriptors of its own, as each shard has, and a file's memory is freed with the last.

    The supervisor never reads the files. Without one, a shard packs its matrices for itself.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._by_rank: dict[int, MemoryFile] = {}

    def inherit(self, previous: "RepackFiles") -> None:
        """For a generation whose shards would pack the very same matrices."""
        with suppress(OSError):
            for rank, file in previous._by_rank.items():
                self._by_rank[rank] = file.duplicate()

    def share(self, rank: int, child: Child) -> str:
        """The path for its assignment, which is empty if there is no file."""
        try:
            if rank not in self._by_rank:
                self._by_rank[rank] = MemoryFile.create("packed weights")
            return child.share(self._by_rank[rank])
        except OSError:
            return ""

    def discard_if_suspect(self, incident: Incident, failures_in_a_row: int) -> None:
        """Damage to a file would otherwise end every shard that maps it, for as long as the launcher runs."""
        if incident.cause not in _CAUSES_OF_DAMAGED_DATA:
            return
        if incident.phase in _PHASES_OF_FIRST_USE or failures_in_a_row == _SUSPICIOUS_FAILURE:
            self.discard()

    def discard(self) -> None:
        """Shards that run keep what they have mapped. The next to start gets an empty file."""
        for file in self._by_rank.values():
            file.release(self._reactor)
        self._by_rank = {}
