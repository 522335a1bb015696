"""Describes the server for its router, and so for /status."""

import os

from launcher.supervisor.generations.generation import Deployment
from launcher.supervisor.generations.rollout import Generations
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.units.base import Context
from shard_proto import VERSION
from shard_proto.v1.control_pb2 import IncidentCount, View
from shard_proto.v1.inference_pb2 import Reload, Remedy, Status


def view(context: Context, generations: Generations, shutdown: Shutdown | None) -> View:
    current, reload, now = generations.current, generations.reload, context.now
    state, detail = overall(context, generations)
    if shutdown:
        state, detail = ("failed", str(shutdown.error)) if shutdown.error else ("draining", "the server is stopping")
    others = reload.other.replicas if reload and reload.other else []
    return View(
        status=Status(
            state=state,
            detail=detail,
            launcher_pid=os.getpid(),
            replicas=[replica.status for replica in current.replicas],
            spares=[child.status for child in generations.spares.children if child.process.pid],
            workers=[worker.status for worker in generations.workers.all],
            incidents=context.ledger.latest,
            remedies=remedies(current),
            version=VERSION,
            model=current.config.model.served_name,
            generation=current.number,
            reload=Reload(state=reload.state, detail=reload.detail, replicas=[each.status for each in others])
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
        workers_remain=generations.workers.running,
        refuse_requests=bool(shutdown and now >= shutdown.refuse_at),
        abort_reason=shutdown.reason if shutdown and now >= shutdown.abort_at else "",
    )


def overall(context: Context, generations: Generations) -> tuple[str, str]:
    """The state of a server that is not stopping, and the phases or causes behind it."""
    current, workers = generations.current, [each for each in generations.workers.all if not each.exited]
    down = [replica for replica in current.replicas if not replica.ready]
    details = [child.activity for child in current.preflight.children]
    details += [detail for replica in down for detail in replica.details]
    for worker in (each for each in workers if not each.ready or each.retiring):
        cause = f" ({worker.last_incident.summary})" if worker.last_incident else ""
        details.append(f"worker {worker.name}: {worker.status.state}{cause}")
    serving = any(unit.ready for unit in current.replicas or workers)
    if serving and not down and not details:
        return "ready", ""
    return "degraded" if serving else "recovering" if context.has_served else "starting", "; ".join(details)


def remedies(deployment: Deployment) -> list[Remedy]:
    found = [
        *(remedy for replica in deployment.replicas for remedy in replica.remedies),
        *deployment.context.gpus.remedies,
    ]
    return list({(remedy.setting, remedy.value): remedy for remedy in found}.values())
