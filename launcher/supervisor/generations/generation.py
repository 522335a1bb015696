"""One load of one model under one config: the plan that preflight made for it, and the replicas that carry it out."""

from collections.abc import Collection, Sequence

import structlog

from launcher.errors import StartError
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.generations.unconcerned import packs_the_same, unconcerned_replicas
from launcher.supervisor.recovery.remedies import Remedies
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.local_replica import LocalReplica
from launcher.supervisor.units.remote_replica import RemoteReplica
from launcher.supervisor.units.repack_files import RepackFiles
from launcher.supervisor.units.replica import GenerationState, Replica
from shard_proto.v1.control_pb2 import Plan, ReplicaId, Route


class Generation:
    def __init__(
        self,
        host: Host,
        version: ConfigVersion,
        name: str,
        number: int,
        replica_ids: Sequence[int],
        previous: "Generation | None" = None,
        kept: Collection[int] = (),
    ) -> None:
        """It shares with `previous` the replicas whose indexes are in `kept`."""
        config = version.models[name]
        self.name = name
        self.number = number
        self.version = version
        self.plan = Plan(generation=number)
        self.plan.MergeFrom(version.plans[name])
        self.fatal_error: StartError | None = None  # one that no restart of a replica can mend
        log_fields = {"model": name} if version.config.serves_several else {}
        repack_files = RepackFiles(host.reactor)
        self.state = GenerationState(config, self.plan, Remedies(config), repack_files, replica_ids, log_fields)
        if previous and packs_the_same(previous.plan, self.plan):
            repack_files.inherit(previous.state.repack_files)
        self.replicas: list[Replica] = []  # by index; there is at least one
        self._host = host
        self._placements = [host.devices.place(version.number, each, version.crowded) for each in self.plan.replicas]
        kind = RemoteReplica if self.plan.bundle else LocalReplica
        for index, placement in enumerate(self._placements):
            if previous and index in kept:
                self.replicas.append(previous.replicas[index])
            else:
                self.replicas.append(kind(host, self.state, index, placement))

    @property
    def own_replicas(self) -> list[Replica]:
        """A replica that two generations share belongs to the old one until `take_over`, and then to the new."""
        return [replica for replica in self.replicas if replica.generation is self.state]

    @property
    def routes(self) -> list[Route]:
        routes = []
        for replica in self.replicas:
            route = Route(replica=ReplicaId(generation=self.number, index=replica.index))
            route.MergeFrom(replica.route)
            route.id = replica.id
            route.model = self.name
            route.is_closed = replica.duty != "serving"
            routes.append(route)
        return routes

    @property
    def weights_changed(self) -> bool:
        return not self.fatal_error and any(replica.weights_changed for replica in self.own_replicas)

    @property
    def has_lost_its_weights(self) -> bool:
        """Whether they have changed, and no replica is left that has the old ones."""
        on_duty = [replica for replica in self.replicas if not replica.is_drained]
        changed = [replica.weights_changed for replica in on_duty]
        return any(changed) and all(replica.weights_changed or replica.error for replica in on_duty)

    @property
    def why_stranded(self) -> str | None:
        """Set while every replica that is not drained has given up.

        That is no `error`, which would end the server: its next start would use the cards that are out for service.
        """
        drained = [replica for replica in self.replicas if replica.is_drained]
        others = [replica for replica in self.replicas if not replica.is_drained]
        if self.fatal_error or not drained or not others or not all(replica.error for replica in others):
            return None
        last = max(others, key=lambda replica: replica.state.since)
        advice = f"run `launcher resume {drained[0].id}` or `launcher restart {last.id}`"
        return f"only drained replicas are left, so {advice}. The last failure: {last.error}"

    @property
    def serves(self) -> bool:
        return any(replica.ready for replica in self.replicas)

    @property
    def error(self) -> StartError | None:
        """Why it will never serve again, if so: the error of the last replica to give up."""
        if self.fatal_error or not all(replica.error for replica in self.replicas):
            return self.fatal_error
        return max(self.replicas, key=lambda replica: replica.state.since).error

    @property
    def holds_memory(self) -> bool:
        return any(replica.dying or (replica.occupies_devices and not replica.error) for replica in self.own_replicas)

    def settled_for(self, seconds: float) -> bool:
        now = self._host.now
        return all(replica.settled and now - replica.state.since >= seconds for replica in self.replicas)

    def poll(self) -> None:
        """Replicas are restarted even while the server stops, since its streams must finish."""
        was_stranded = self.why_stranded
        for replica in self.own_replicas:
            was_ready = replica.ready
            replica.poll()
            if replica.ready and not was_ready:
                structlog.get_logger().info("replica ready", **replica.tags, restarts=replica.restarts)
        if self.why_stranded and not was_stranded:
            structlog.get_logger().error("no replica is left in service", model=self.name, reason=self.why_stranded)
        if self.serves:
            self.state.has_served = True
        elif self.state.has_served and not any(replica.occupies_devices for replica in self.replicas):
            self.state.repack_files.discard()  # its replicas have made way for others, which may need the memory

    def suspend(self) -> None:
        for replica in self.own_replicas:
            replica.suspend()

    def give_up(self, error: StartError) -> None:
        self.fatal_error = error
        self.suspend()

    def end(self) -> None:
        self.suspend()
        self.state.repack_files.discard()
        self._host.devices.release(self._placements)

    @property
    def healthy_indexes(self) -> list[int]:
        """Of the replicas that run just as they were planned, or would if they were not drained."""
        return [
            replica.index
            for replica, planned in zip(self.replicas, self.plan.replicas, strict=True)
            if (replica.ready or replica.is_drained)
            and not replica.remedies
            and replica.placement.devices == list(planned.devices)
        ]

    def unconcerned_by(self, version: ConfigVersion, name: str, indexes: Collection[int]) -> list[int]:
        """Those of these replicas that the model of this name could take over, as they run, under a new config."""
        config, plan = version.models[name], version.plans[name]
        return unconcerned_replicas(self.state.config, self.plan, config, plan, indexes, version.crowded)

    def take_over(self) -> None:
        for replica, placement in zip(self.replicas, self._placements, strict=True):
            if replica.generation is not self.state:
                placement.devices = replica.placement.devices
                replica.move_to(self.state, placement)

    def blame_request(self, crashes: Collection[int]) -> None:
        """Ends the remedies that these crashes alone had led to."""
        before = self.state.remedies.in_force
        self.state.remedies.blame_request(crashes)
        if self.state.remedies.in_force != before:
            for replica in self.own_replicas:
                replica.follow_remedies()
