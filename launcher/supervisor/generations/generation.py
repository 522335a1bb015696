"""One model under one config: the plan that preflight made for it, and the replicas that carry it out."""

import structlog

from launcher.errors import StartError
from launcher.supervisor.generations.config_version import ConfigVersion
from launcher.supervisor.recovery.remedies import Remedies
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.local_replica import LocalReplica
from launcher.supervisor.units.remote_replica import RemoteReplica
from launcher.supervisor.units.replica import GenerationState, Replica
from shard_proto.v1.control_pb2 import Plan


class Generation:
    def __init__(self, host: Host, version: ConfigVersion, plan: Plan) -> None:
        assert version.preflight_result, "a plan comes from a preflight that has passed"
        self.number = version.number
        self.plan = plan
        self.state = GenerationState(version.config, plan, version.folder, Remedies(version.config))
        self.replicas: list[Replica] = []  # by index; there is at least one
        self._host = host
        kind = RemoteReplica if plan.bundle else LocalReplica
        for index, replica_plan in enumerate(plan.replicas):
            placement = host.devices.place(self.number, replica_plan, version.preflight_result.crowded)
            self.replicas.append(kind(host, self.state, index, placement))

    @property
    def serves(self) -> bool:
        return any(replica.ready for replica in self.replicas)

    @property
    def error(self) -> StartError | None:
        """Why it will never serve again, if so: the error of the last replica to give up."""
        if not all(replica.error for replica in self.replicas):
            return None
        return max(self.replicas, key=lambda replica: replica.state.since).error

    @property
    def spares_wanted(self) -> int:
        """Each of supervisor.spares is enough shards for a whole replica. A cluster's nodes keep their own."""
        if self.plan.bundle:
            return 0
        return self.state.config.supervisor.spares * len(self.plan.replicas[0].devices)

    def settled_for(self, seconds: float) -> bool:
        now = self._host.now
        return all(replica.settled and now - replica.state.since >= seconds for replica in self.replicas)

    def poll(self) -> None:
        """Replicas are restarted even while the server stops, since its streams must finish."""
        for replica in self.replicas:
            was_ready = replica.ready
            replica.poll()
            if replica.ready and not was_ready:
                structlog.get_logger().info("replica ready", replica=replica.index, restarts=replica.restarts)
        if self.serves:
            self.state.has_served = True

    def suspend(self) -> None:
        for replica in self.replicas:
            replica.suspend()
