"""What belongs to this machine, and so is shared by every model, worker and generation on it."""

import os
from pathlib import Path
from typing import NamedTuple

from launcher.config import Config
from launcher.history.recorder import Recorder
from launcher.supervisor.incidents.history import IncidentHistory
from launcher.supervisor.incidents.oom import OomWatch
from launcher.supervisor.processes.children import Children
from launcher.supervisor.processes.memory_file import MemoryFile
from launcher.supervisor.processes.process import Spawn
from launcher.supervisor.processes.reactor import Reactor
from launcher.supervisor.recovery.allocator import DeviceAllocator
from launcher.supervisor.recovery.blames import Blames
from launcher.supervisor.units.spares import Spares
from shard_proto.progress import IDLE_TICK
from shard_proto.v1.control_pb2 import RemoteAccess

_BUSY_TICK = 0.025
_LINK_SECRET_BYTES = 32


class ClusterNode(NamedTuple):
    """What a host knows of its part in a cluster, where it runs one replica for a router elsewhere."""

    replica: int  # as the head numbers it
    name: str
    remote_access: RemoteAccess


class Host:
    """There is one for each supervisor. Time and processes reach the supervisor only through `reactor` and `spawn`."""

    def __init__(
        self,
        config: Config,
        run_directory: Path | None,
        reactor: Reactor,
        spawn: Spawn,
        oom: OomWatch,
        node: ClusterNode | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.config = config  # the one in force; a reload replaces it when new requests go to the new generation
        self.run_directory = run_directory
        self.reactor = reactor
        self.oom = oom
        self.node = node
        self.link_secret = os.urandom(_LINK_SECRET_BYTES)  # the router's key for links to other machines
        self.children = Children(reactor, spawn)
        self.incidents = IncidentHistory(recorder)
        self.devices = DeviceAllocator(reactor.clock)
        self.blames = Blames(reactor.clock)
        self.spares = Spares(self)
        # Those of generations that have ended. One is used again and never closed, since a child may be about to open
        # its path, which must not come to mean some other file.
        self.free_tokenizer_files: list[MemoryFile] = []

    @property
    def now(self) -> float:
        return self.reactor.clock.now

    def wait(self, *, idle: bool = False) -> None:
        """Waits for the next event or tick, and then looks at every child. An idle host ticks less often."""
        self.reactor.wait(IDLE_TICK if idle else _BUSY_TICK)
        self.children.observe()
        self.oom.observe(self.now)
        self.incidents.observe(self.now)

    def kill_children(self) -> None:
        """Returns once each is gone, or has been reported as unkillable."""
        for child in self.children.all:
            child.process.kill()
        while self.children.all:
            self.wait()
