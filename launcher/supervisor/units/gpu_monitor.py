"""The child that reports the GPUs' figures and Xid errors. It is a process of its own because the driver can hang."""

from launcher.config.schema import SupervisorConfig
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.v1.control_pb2 import Order, Plan, ReplicaPlan


class GpuMonitor(Unit):
    role = "monitor"
    gives_up = False  # shards serve without it

    def __init__(self, host: Host, limits: SupervisorConfig, health: GpuHealth) -> None:
        super().__init__(host)
        self._limits = limits
        self._watched: set[str] = set()
        self._opened: set[str] = set()  # by its latest process
        self._health = health

    @property
    def limits(self) -> SupervisorConfig:
        return self._limits

    @property
    def settled(self) -> bool:
        return super().settled or not self._watched

    @property
    def holds_a_drained_gpu(self) -> bool:
        """The driver refuses to reset a card that any process has open."""
        return bool(self._opened & self.host.devices.drained) and (bool(self.children) or self.dying)

    def watch(self, gpus: set[str]) -> None:
        """A change takes a new process, since NVML cannot close one card alone. That is no failure."""
        if gpus == self._watched:
            return
        for gpu in self._watched - gpus:
            self._health.forget_figures(gpu)
        self._watched = gpus
        for child in self.children:
            child.on_report = lambda _: None
        self.suspend()
        self.resume()

    @property
    def _is_held_back(self) -> bool:
        return self.suspended or not self._watched

    def _launch(self) -> None:
        self._opened = self._watched
        child = self.host.children.start(self.role, "launcher.host.monitor:main")
        self.children.append(child)
        child.on_report = self._health.handle_report
        child.send(Order(plan=Plan(replicas=[ReplicaPlan(devices=sorted(self._watched))])))
