"""The generations of one model: the one that serves and, during a reload, the one that is coming or going."""

from launcher.supervisor.generations import reload_policy
from launcher.supervisor.generations.generation import Generation
from launcher.supervisor.recovery.allocator import DeviceAllocator
from launcher.supervisor.units.replica import Replica
from launcher.supervisor.units.router_use import RouterUse
from shard.checkpoint.identity import have_same_bytes


class Rollout:
    def __init__(self, first: Generation, devices: DeviceAllocator) -> None:
        self.current = first
        # The new generation until `switch`, then the old one. None outside a reload.
        self.transitional: Generation | None = None
        # The replicas that compete with those of `current` for room. They stay here after `drop_transitional`,
        # since their processes take a while to die.
        self._competitors: list[Replica] = []
        self._has_stopped_old = False
        self.is_paused = False  # whether a reload has new requests wait
        self.is_bystander = False  # whether the reload under way is about other models
        self._devices = devices

    @property
    def generations(self) -> list[Generation]:
        return [self.current, self.transitional] if self.transitional else [self.current]

    @property
    def is_open(self) -> bool:
        """Whether new requests may go to `current`."""
        return not self.is_paused and not self.current.has_lost_its_weights and not self.current.why_stranded

    @property
    def has_suspended_replicas(self) -> bool:
        return not self.current.error and any(replica.suspended for replica in self.current.replicas)

    @property
    def is_changing(self) -> bool:
        """Whether a reload is at work on it, or is about to be."""
        return bool(self.transitional) or self.has_suspended_replicas or self.current.weights_changed

    def begin(self, new: Generation, *, is_bystander: bool) -> None:
        """The new replicas are suspended until the reload finds room for them.

        A bystander goes on with its remedies, and how it fares is not the reload's doing.
        """
        new.suspend()
        self.is_bystander = is_bystander
        if is_bystander:
            new.state.remedies = self.current.state.remedies
            new.state.has_served = self.current.state.has_served
            new.state.has_served_before = self.current.state.has_served_before
        self.transitional = new
        self._competitors = new.own_replicas
        self._has_stopped_old = False

    def restart_if_weights_are_back(self) -> None:
        """A file that is copied over itself has other bytes only for a while."""
        if self.transitional and have_same_bytes(self.current.plan.model.weights, self.transitional.plan.model.weights):
            for replica in self.current.replicas:
                replica.weights_changed = False

    def decide(self, router: RouterUse, *, workers_settled: bool) -> reload_policy.Decision:
        """Between `begin` and `switch`."""
        assert self.transitional
        if not self.is_bystander:
            return reload_policy.decide(self._snapshot(router, workers_settled=workers_settled))
        number = self.transitional.number
        if reason := router.why_unloadable(number):  # its shards stay, but its template may be another
            return reload_policy.Fail(reason)
        return reload_policy.Switch() if router.has_loaded(number) or self.transitional.error else reload_policy.Wait()

    @property
    def _new_replicas(self) -> list[Replica]:
        """Those that the reload must start, in the order in which the policy knows them."""
        assert self.transitional
        return [replica for replica in self.transitional.replicas if not replica.is_drained]

    def _snapshot(self, router: RouterUse, *, workers_settled: bool) -> reload_policy.Snapshot:
        assert self.transitional
        return reload_policy.Snapshot(
            old=[reload_policy.OldReplica(replica.ready, replica.waits_for_room) for replica in self.current.replicas],
            new=[self._describe_new(replica) for replica in self._new_replicas],
            workers_settled=workers_settled,
            router_error=router.why_unloadable(self.transitional.number),
            router_has_new_plan=router.has_loaded(self.transitional.number),
            has_stopped_old=self._has_stopped_old,
            intake_paused=not self.is_open,
            old_has_requests=not router.is_done_with(self.current.number) and not self.current.why_stranded,
        )

    def start_or_stop_replicas(self, decision: reload_policy.Decision) -> None:
        match decision:
            case reload_policy.StartNew(indexes):
                for index in indexes:
                    self._new_replicas[index].resume()
            case reload_policy.StopUnplaced(indexes):
                for index in indexes:
                    self.current.replicas[index].suspend()
            case reload_policy.StopOld(indexes):
                self._has_stopped_old = True
                for index in indexes:
                    self.current.replicas[index].suspend()

    def switch(self) -> None:
        assert self.transitional
        old = self.current
        self.current = self.transitional
        self.transitional = old
        self.current.take_over()
        self.is_paused = False
        self._competitors = old.own_replicas

    def drop_transitional(self) -> None:
        """Ends the new generation if there has been no switch, and otherwise the old one."""
        self.is_paused = False
        if self.transitional:
            self.transitional.end()
            self.transitional = None

    def resume_where_there_is_room(self) -> None:
        for replica in self.current.replicas:
            if replica.suspended and not self.current.fatal_error and not self._blockers(replica, self._competitors):
                replica.resume()

    def _describe_new(self, replica: Replica) -> reload_policy.NewReplica:
        return reload_policy.NewReplica(
            suspended=replica.suspended,
            ready=replica.ready,
            waits_for_room=replica.waits_for_room,
            blockers=[blocker.index for blocker in self._blockers(replica, self.current.replicas)],
            error=_why_it_cannot_serve(replica),
            last_incident=replica.last_incident.summary if replica.last_incident else None,
        )

    def _blockers(self, replica: Replica, competitors: list[Replica]) -> list[Replica]:
        return [
            competitor
            for competitor in competitors
            if competitor is not replica
            and self._devices.in_each_others_way(replica.placement, competitor.placement)
            and competitor.occupies_devices
        ]


def _why_it_cannot_serve(replica: Replica) -> str | None:
    if replica.weights_changed:
        return "the weights changed during the reload"
    return str(replica.error) if replica.error else None
