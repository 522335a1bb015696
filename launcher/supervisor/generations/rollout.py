"""The generations of one model: the one that serves and, during a reload, the one that is coming or going."""

from launcher.supervisor.generations import reload_policy
from launcher.supervisor.generations.generation import Generation
from launcher.supervisor.recovery.allocator import DeviceAllocator
from launcher.supervisor.units.replica import Replica
from launcher.supervisor.units.router import RouterUnit


class Rollout:
    def __init__(self, first: Generation, devices: DeviceAllocator) -> None:
        self.current = first
        # The new generation until `switch`, then the old one. None outside a reload.
        self.other: Generation | None = None
        # The replicas that compete with those of `current` for room. They stay here after `drop_other`, since their
        # processes take a while to die.
        self._rivals: list[Replica] = []
        self._has_made_way = False
        self._devices = devices

    @property
    def generations(self) -> list[Generation]:
        return [self.current, self.other] if self.other else [self.current]

    @property
    def has_held_replicas(self) -> bool:
        return any(replica.held for replica in self.current.replicas)

    def begin(self, new: Generation) -> None:
        """The new replicas are held until the reload finds room for them."""
        new.hold()
        self.other = new
        self._rivals = new.replicas
        self._has_made_way = False

    def snapshot(self, router: RouterUnit, *, workers_settled: bool) -> reload_policy.Snapshot:
        """Between `begin` and `switch`."""
        assert self.other
        return reload_policy.Snapshot(
            old=[reload_policy.OldReplica(replica.ready, replica.waits_for_room) for replica in self.current.replicas],
            new=[self._describe_new(replica) for replica in self.other.replicas],
            workers_settled=workers_settled,
            router_has_new_plan=router.has_loaded(self.other.number),
            has_made_way=self._has_made_way,
            intake_paused=router.intake_paused,
            old_has_requests=not router.is_done_with(self.current.number),
        )

    def start_or_stop_replicas(self, decision: reload_policy.Decision) -> None:
        assert self.other
        match decision:
            case reload_policy.StartNew(indexes):
                for index in indexes:
                    self.other.replicas[index].resume()
            case reload_policy.StopUnplaced(indexes):
                for index in indexes:
                    self.current.replicas[index].hold()
            case reload_policy.MakeWay(indexes):
                self._has_made_way = True
                for index in indexes:
                    self.current.replicas[index].hold()

    def switch(self) -> None:
        assert self.other
        old = self.current
        self.current = self.other
        self.other = old
        self._rivals = old.replicas

    def drop_other(self) -> None:
        """Ends the new generation if there has been no switch, and otherwise the old one."""
        if self.other:
            self.other.hold()
            self.other = None

    def resume_where_there_is_room(self) -> None:
        for replica in self.current.replicas:
            if replica.held and not self._blockers(replica, self._rivals):
                replica.resume()

    def _describe_new(self, replica: Replica) -> reload_policy.NewReplica:
        return reload_policy.NewReplica(
            held=replica.held,
            ready=replica.ready,
            waits_for_room=replica.waits_for_room,
            blockers=[blocker.index for blocker in self._blockers(replica, self.current.replicas)],
            error=str(replica.error) if replica.error else None,
            last_incident=replica.last_incident.summary if replica.last_incident else None,
        )

    def _blockers(self, replica: Replica, rivals: list[Replica]) -> list[Replica]:
        return [
            rival
            for rival in rivals
            if self._devices.in_each_others_way(replica.placement, rival.placement) and rival.occupies_devices
        ]
