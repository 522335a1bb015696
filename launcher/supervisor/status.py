"""Describes the server for its router, and so for /status."""

import os

from launcher.supervisor.generations.reload import Reload
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.worker import Worker
from shard_proto import VERSION
from shard_proto.v1 import inference_pb2
from shard_proto.v1.control_pb2 import IncidentCount, View
from shard_proto.v1.inference_pb2 import Remedy, Status


def build_view(host: Host, workload: Workload, reload: Reload | None, *, has_served: bool) -> View:
    details = what_is_not_ready(workload)
    status = Status(
        state=_state(workload, all_is_ready=not details, has_served=has_served),
        detail="; ".join(details),
        launcher_pid=os.getpid(),
        replicas=[replica.status for replica in workload.current_replicas],
        spares=[child.status for child in host.spares.children if child.process.pid],
        workers=[worker.status for worker in workload.workers.all],
        incidents=host.incidents.latest,
        remedies=remedies_in_force(workload),
        version=VERSION,
        model=workload.current.config.model.served_name,
        generation=workload.current.number,
        reload=_reload_status(workload, reload) if reload else None,
    )
    incident_counts = [
        IncidentCount(cause=cause, process=process, count=count)
        for (cause, process), count in host.incidents.counts.items()
    ]
    return View(
        status=status,
        routes=[route for generation in workload.generations for route in generation.routes],
        generations=[version.number for version in workload.versions if not workload.error_of(version)],
        incident_counts=incident_counts,
        latest_generation=workload.latest_number,
        gpus=workload.current.gpu_health.samples.values(),
        blames=host.blames.current,
        has_served=has_served,
        workers_remain=workload.workers.running,
    )


def add_shutdown(view: View, shutdown: Shutdown, now: float) -> None:
    if shutdown.error:
        view.status.state = "failed"
        view.status.detail = str(shutdown.error)
    else:
        view.status.state = "draining"
        view.status.detail = "the server is stopping"
    view.refuse_requests = now >= shutdown.refuse_at
    if now >= shutdown.abort_at:
        view.abort_reason = shutdown.reason


def what_is_not_ready(workload: Workload) -> list[str]:
    """The phases and causes behind any state but ready."""
    details = [child.activity for child in workload.current.preflight.children]
    for replica in workload.current_replicas:
        if not replica.ready:
            details += replica.details
    for worker in workload.workers.all:
        if not worker.exited and (worker.terminating or not worker.ready):
            details.append(_worker_detail(worker))
    return details


def remedies_in_force(workload: Workload) -> list[Remedy]:
    """Each one once, although several replicas may run under it."""
    remedies = [remedy for replica in workload.current_replicas for remedy in replica.remedies]
    remedies += workload.current.gpu_health.remedies
    distinct = {(remedy.setting, remedy.value): remedy for remedy in remedies}
    return list(distinct.values())


def _state(workload: Workload, *, all_is_ready: bool, has_served: bool) -> str:
    replicas = workload.current_replicas
    is_serving = any(replica.ready for replica in replicas) if replicas else workload.workers.any_ready
    if not is_serving:
        return "recovering" if has_served else "starting"
    if all_is_ready and all(replica.ready for replica in replicas):  # one that is about to start has no detail
        return "ready"
    return "degraded"


def _worker_detail(worker: Worker) -> str:
    detail = f"worker {worker.name}: {worker.status.state}"
    if worker.last_incident:
        detail += f" ({worker.last_incident.summary})"
    return detail


def _reload_status(workload: Workload, reload: Reload) -> inference_pb2.Reload:
    coming_or_going = [rollout.transitional for rollout in workload.models.values() if rollout.transitional]
    replicas = [replica.status for generation in coming_or_going for replica in generation.own_replicas]
    return inference_pb2.Reload(state=reload.state, detail=reload.detail, replicas=replicas)
