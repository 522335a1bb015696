"""The child that reports the GPUs' figures and Xid errors. It is a process of its own because the driver can hang."""

from collections.abc import Sequence

from launcher.config.schema import SupervisorConfig
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.v1.control_pb2 import Order, Plan, ReplicaPlan


class GpuMonitor(Unit):
    role = "monitor"
    gives_up = False  # shards serve without it

    def __init__(self, host: Host, limits: SupervisorConfig, watched: Sequence[ReplicaPlan], health: GpuHealth) -> None:
        super().__init__(host)
        self._limits = limits
        self._watched = watched
        self._health = health

    @property
    def limits(self) -> SupervisorConfig:
        return self._limits

    def _launch(self) -> None:
        child = self.host.children.start(self.role, "launcher.host.monitor:main")
        self.children.append(child)
        child.on_report = self._health.handle_report
        child.send(Order(plan=Plan(replicas=self._watched)))
