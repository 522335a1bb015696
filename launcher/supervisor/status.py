"""Describes the server for its router, and so for /status."""

import os
import socket
from collections.abc import Sequence

from launcher.supervisor.child import Child
from launcher.supervisor.generations import Generations
from launcher.supervisor.replica import Replica
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.unit import Context
from shard_proto import VERSION
from shard_proto.v1.control_pb2 import IncidentCount, View
from shard_proto.v1.inference_pb2 import Reload, ReplicaStatus, ShardStatus, Status


def view(context: Context, generations: Generations, shutdown: Shutdown | None) -> View:
    current, reload, now = generations.current, generations.reload, context.now
    state, detail = overall(current.replicas, current.preflight.children, has_served=context.has_served)
    if shutdown:
        state, detail = ("failed", str(shutdown.error)) if shutdown.error else ("draining", "the server is stopping")
    others = reload.other.replicas if reload and reload.other else []
    return View(
        status=Status(
            state=state,
            detail=detail,
            launcher_pid=os.getpid(),
            replicas=map(of_replica, current.replicas),
            spares=of_shards(generations.spares.children),
            incidents=context.ledger.latest,
            remedies=[*current.remedies.in_force.values(), *current.context.gpus.remedies],
            version=VERSION,
            model=current.config.model.served_name,
            generation=current.number,
            reload=Reload(state=reload.state, detail=reload.detail, replicas=map(of_replica, others))
            if reload
            else None,
        ),
        routes=[replica.route for deployment in generations.all for replica in deployment.replicas],
        generations=[deployment.number for deployment in generations.all if not deployment.error],
        incident_counts=[
            IncidentCount(cause=cause, process=process, count=count)
            for (cause, process), count in context.ledger.counts.items()
        ],
        latest_generation=generations.latest,
        reloads=generations.outcomes,
        gpus=current.context.gpus.samples.values(),
        has_served=context.has_served,
        refuse_requests=bool(shutdown and now >= shutdown.refuse_at),
        abort_reason=shutdown.reason if shutdown and now >= shutdown.abort_at else "",
    )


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
    details += [f"replica {replica.index} has made way for a reload" for replica in down if replica.held]
    for child in [*starting, *(child for replica in down for child in replica.children)]:
        fraction = child.progress.fraction
        details.append(f"{child.name}: {child.phase.label}" + ("" if fraction is None else f" {fraction:.0%}"))
    state = "degraded" if len(down) < len(replicas) else "recovering" if has_served else "starting"
    return state, "; ".join(details)
