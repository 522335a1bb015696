"""Describes replicas and shards for /status."""

import socket
from collections.abc import Sequence

from launcher.supervisor.child import Child
from launcher.supervisor.replica import Replica
from shard_proto.v1.inference_pb2 import ReplicaStatus, ShardStatus


def of_shards(children: Sequence[Child]) -> list[ShardStatus]:
    shards = []
    for child in children:
        if child.process.pid is None:
            continue
        shard = ShardStatus(pid=child.process.pid, phase=child.phase.label, progress=child.progress.fraction)
        if place := child.assignment:
            shard.rank, shard.attention, shard.cpu_isa = place.rank, place.backend, place.cpu_isa
            shard.device = place.plan.replicas[place.replica].devices[place.rank]
        shards.append(shard)
    return shards


def of_replica(replica: Replica) -> ReplicaStatus:
    state = replica.state.stage
    return ReplicaStatus(
        id=replica.index,
        state=state if state in ("ready", "failed") else "recovering" if replica.last_incident else "starting",
        restarts=replica.restarts,
        node=socket.gethostname(),
        shards=of_shards(replica.children),
    )


def overall(replicas: Sequence[Replica], starting: Sequence[Child], *, has_served: bool) -> tuple[str, str]:
    """The state of a server that is not stopping, and the phase or cause behind it."""
    down = [replica for replica in replicas if not replica.ready]
    if replicas and not down:
        return "ready", ""
    details = [replica.last_incident.summary for replica in down if replica.last_incident]
    for child in [*starting, *(child for replica in down for child in replica.children)]:
        fraction = child.progress.fraction
        details.append(f"{child.name}: {child.phase.label}" + ("" if fraction is None else f" {fraction:.0%}"))
    state = "degraded" if len(down) < len(replicas) else "recovering" if has_served else "starting"
    return state, "; ".join(details)
