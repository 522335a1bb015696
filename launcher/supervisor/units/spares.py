"""Shards that have imported torch and wait for an assignment, which makes a restart quick."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from launcher.supervisor.processes.child import Child
from launcher.supervisor.processes.children import child_environment
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Unit
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Order

if TYPE_CHECKING:  # the host has the spares
    from launcher.supervisor.units.host import Host

_SHARD_ENTRY = "shard.main:main"


class Spare(Unit):
    role = "spare"
    gives_up = False

    def __init__(self, host: "Host") -> None:
        super().__init__(host)
        self.extra_env: Mapping[str, str] = {}  # the variables for its next start
        self._preloaded: set[str] = set()

    @property
    def warm(self) -> bool:
        return any(child.phase == Phase.WAITING for child in self.children)

    @property
    def usable(self) -> bool:
        """Whether it runs, and shows no sign of a failure that the detector has yet to report."""
        if not self.children:
            return False
        (child,) = self.children
        return not (child.process.exit or child.failure or child.stacks() or child.process.is_stopped())

    def has_other_environment(self, environment: Mapping[str, str]) -> bool:
        return any(child.environment != environment for child in self.children)

    def preload(self, modules: Sequence[str]) -> None:
        for child in self.children:
            for module in modules:
                if module not in self._preloaded:
                    child.send(Order(preload=module))
                    self._preloaded.add(module)

    def poll(self, *, may_start: bool = True) -> None:
        super().poll(may_start=may_start)
        if self.warm:
            self.tell_policy(restart_policy.BecameReady())
            self.tell_policy(restart_policy.FinishedRequest())  # a spare has done all that is asked of it

    def _launch(self) -> None:
        self.children.append(self.host.children.start(self.role, _SHARD_ENTRY, self.extra_env))
        self._preloaded = set()


class Spares:
    """The host's pool. A spare knows no model until it is taken, so any replica can have it."""

    def __init__(self, host: "Host") -> None:
        self.all: list[Spare] = []
        self._host = host
        self._extra_env: Mapping[str, str] = {}

    @property
    def children(self) -> list[Child]:
        return [child for spare in self.all for child in spare.children]

    def poll(self, wanted: int, extra_env: Mapping[str, str], *, refill: bool, preload: Sequence[str] = ()) -> None:
        """Without `refill`, none is started, and only those with other variables are dismissed."""
        if extra_env != self._extra_env:
            self._extra_env = extra_env
            self._dismiss_stale(child_environment(extra_env))
        if refill:
            while len(self.all) > wanted:
                self.all.pop().stop()
            while len(self.all) < wanted:
                self.all.append(Spare(self._host))
        for spare in self.all:
            spare.extra_env = extra_env
            spare.poll(may_start=refill)
            spare.preload(preload)

    def take(self, extra_env: Mapping[str, str]) -> Child:
        """A shard that was started with these variables: the best spare, or else a new process."""
        environment = child_environment(extra_env)
        usable = [spare for spare in self.all if spare.usable and not spare.has_other_environment(environment)]
        if not usable:
            return self._host.children.start("shard", _SHARD_ENTRY, extra_env)
        best = max(usable, key=lambda spare: spare.warm)
        self.all.remove(best)
        (child,) = best.hand_over()
        child.role = "shard"
        return child

    def _dismiss_stale(self, environment: Mapping[str, str]) -> None:
        stale = [spare for spare in self.all if spare.has_other_environment(environment)]
        for spare in stale:
            spare.stop()
            self.all.remove(spare)
