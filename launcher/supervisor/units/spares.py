"""Shards that have imported torch and wait for an assignment, which makes a restart quick."""

from collections.abc import Callable, Mapping

from launcher.supervisor.incidents import evidence
from launcher.supervisor.processes.child import Child
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Context, Unit
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Order

_ENTRY = "shard.main:main"


class _Slot(Unit):
    role = "spare"
    gives_up = False

    def __init__(self, context: Context, settings: Callable[[], Mapping[str, str]]) -> None:
        super().__init__(context)
        self._settings, self._preloaded = settings, ""

    def _launch(self) -> None:
        self.children.append(self.context.family.spawn(self.role, _ENTRY, self._settings()))
        self._preloaded = ""

    def preload(self, module: str) -> None:
        for child in self.children if module and module != self._preloaded else ():
            self._preloaded = module
            child.send(Order(preload=module))

    @property
    def warm(self) -> bool:
        return any(child.phase == Phase.WAITING for child in self.children)

    def poll(self, *, may_start: bool = True) -> None:
        super().poll(may_start=may_start)
        if self.warm:
            self.tell(restart_policy.BecameReady())
            self.tell(restart_policy.FinishedRequest())  # a spare has done all that is asked of it


class Spares:
    def __init__(self, context: Context, settings: Callable[[], Mapping[str, str]]) -> None:
        self._context, self._settings = context, settings
        self.slots: list[_Slot] = []

    @property
    def children(self) -> list[Child]:
        return [child for slot in self.slots for child in slot.children]

    def poll(self, wanted: int, *, refill: bool, preload: str = "") -> None:
        while len(self.slots) > wanted and refill:
            self.slots.pop().stop()
        while len(self.slots) < wanted and refill:
            self.slots.append(_Slot(self._context, self._settings))
        for slot in self.slots:
            slot.poll(may_start=refill)
            slot.preload(preload)

    def take(self, settings: Mapping[str, str]) -> Child:
        """The best spare that was started with these settings, or a new process."""
        current = self._context.family.environment(settings)
        for slot in [slot for slot in self.slots if any(child.environment != current for child in slot.children)]:
            slot.stop()
            self.slots.remove(slot)
        usable = [slot for slot in self.slots if slot.children and _is_sound(slot.children[0])]
        if not usable:
            return self._context.family.spawn("shard", _ENTRY, settings)
        slot = max(usable, key=lambda slot: slot.warm)
        self.slots.remove(slot)
        (child,) = slot.release()
        child.role = "shard"
        return child


def _is_sound(child: Child) -> bool:
    return not (child.process.exit or child.failure or child.stacks() or evidence.is_stopped(child.process.pid))
