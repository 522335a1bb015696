"""Describes the server for its router, and so for /status."""

import os

from launcher.config.schema import ModelConfig
from launcher.supervisor.destinations import info_of, task_of
from launcher.supervisor.devices import device_statuses
from launcher.supervisor.generations.reload import Reload
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.shutdown import Shutdown
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.worker import Worker
from shard_proto import VERSION
from shard_proto.v1 import inference_pb2
from shard_proto.v1.control_pb2 import IncidentCount, View
from shard_proto.v1.inference_pb2 import ModelStatus, Remedy, ReplicaStatus, Status, WorkerStatus

_SERVING = ("ready", "degraded")


def build_view(host: Host, workload: Workload, reload: Reload | None, *, has_served: bool, has_started: bool) -> View:
    models = [_model_status(workload, model) for model in workload.current.config.models]
    details = _what_is_not_ready(workload, models)
    ids_by_model = workload.models.ids_by_model(workload.current)
    replicas = _replica_statuses(workload, ids_by_model)
    status = Status(
        state=_state(workload, models, all_is_ready=not details, has_served=has_served, has_started=has_started),
        detail="; ".join(details),
        launcher_pid=os.getpid(),
        models=models,
        replicas=replicas,
        devices=device_statuses(workload.current, replicas, host.devices.drained),
        preflight=next((child.status for child in workload.current.preflight.children), None),
        spares=[child.status for child in host.spares.children if child.process.pid],
        workers=_worker_statuses(workload),
        incidents=host.incidents.latest,
        remedies=remedies_in_force(workload),
        version=VERSION,
        model=workload.current.config.model.served_name,
        generation=workload.current.number,
        reload=_reload_status(workload, reload) if reload else None,
    )
    incident_counts = [
        IncidentCount(cause=cause, process=process, model=model, count=count)
        for (cause, process, model), count in host.incidents.counts.items()
    ]
    return View(
        status=status,
        routes=[route for generation in workload.generations for route in generation.routes],
        generations=[generation.number for generation in workload.generations if not generation.error],
        incident_counts=incident_counts,
        history_file=host.incidents.path,
        latest_generation=workload.models.latest_number,
        gpus=workload.current.gpu_health.samples.values(),
        blames=host.blames.current,
        has_served=has_served,
        workers_remain=workload.workers.running,
        replica_ids=sorted(number for ids in ids_by_model.values() for number in ids),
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
    return _what_is_not_ready(workload, [_model_status(workload, model) for model in workload.current.config.models])


def is_still_starting(workload: Workload) -> bool:
    """Whether a model or a routed worker that loads at the start has neither been ready nor had a failure."""
    for generation in workload.current_generations:
        has_failed = generation.error or any(replica.last_incident for replica in generation.replicas)
        if generation.state.config.model.load == "start" and not generation.state.has_served and not has_failed:
            return True
    workers = [worker for worker in workload.workers.all if worker.is_routed and worker.spec.config.load == "start"]
    return any(worker.status.state == "starting" for worker in workers)


def remedies_in_force(workload: Workload) -> list[Remedy]:
    """Each one once for each model, although several replicas may run under it."""
    distinct = {}
    for generation in workload.current_generations:
        for replica in generation.replicas:
            for remedy in replica.remedies:
                distinct[generation.name, remedy.setting, remedy.value] = remedy
    for remedy in workload.current.gpu_health.remedies:
        distinct["", remedy.setting, remedy.value] = remedy
    return [
        Remedy(setting=remedy.setting, value=remedy.value, reason=remedy.reason, model=model or None)
        for (model, _, _), remedy in distinct.items()
    ]


def _replica_statuses(workload: Workload, ids_by_model: dict[str, list[int]]) -> list[ReplicaStatus]:
    """A drained replica is listed even while its model is not loaded, or nobody would know to resume it."""
    statuses = [replica.status for replica in workload.current_replicas]
    for name, ids in ids_by_model.items():
        if name not in workload.models.rollouts:
            drained = workload.models.drains.drained.keys() & ids
            statuses += [ReplicaStatus(id=number, state="drained", model=name) for number in drained]
    return sorted(statuses, key=lambda status: status.id)


def _model_status(workload: Workload, model: ModelConfig) -> ModelStatus:
    name = model.name
    plan = workload.current.plans.get(name)
    status = ModelStatus(name=name, task=task_of(plan) if plan else None)
    if plan:
        info = info_of(plan)
        status.has_chat_template = info.has_chat_template
        status.takes_images = info.takes_images
    rollout = workload.models.rollouts.get(name)
    if error := workload.models.error_of(workload.current, name):
        status.state = "failed"
        status.detail = str(error)
    elif rollout and rollout.current.why_stranded:
        status.state = "failed"
        status.detail = rollout.current.why_stranded
    elif rollout:
        generation = rollout.current
        down = [replica for replica in generation.replicas if not replica.ready and not replica.is_drained]
        status.detail = "; ".join(detail for replica in down for detail in replica.details)
        if generation.serves:
            status.state = "degraded" if down else "ready"
        else:
            status.state = "recovering" if generation.state.has_served else "starting"
    elif name in workload.residency.waiting:
        status.state = "starting"
        status.detail = "it waits for others to make room"
    elif plan is None or model.load == "start":
        status.state = "starting"
    else:
        going = [*workload.models.leaving, *workload.models.dying]
        status.state = "draining" if any(generation.name == name for generation in going) else "unloaded"
    return status


def _is_as_it_should_be(workload: Workload, model: ModelStatus) -> bool:
    """For a model on demand, loading and unloading are ordinary work."""
    if model.state == "ready":
        return True
    is_on_demand = workload.current.models[model.name].model.load == "demand" and model.HasField("task")
    return is_on_demand and model.state in ("unloaded", "starting", "draining")


def _what_is_not_ready(workload: Workload, models: list[ModelStatus]) -> list[str]:
    details = [child.activity for child in workload.current.preflight.children]
    for model in models:
        if model.detail and not _is_as_it_should_be(workload, model):
            details.append(f"{model.name}: {model.detail}" if workload.current.config.serves_several else model.detail)
    for worker in workload.workers.all:
        is_down = not worker.exited and (worker.is_leaving or not worker.ready)
        is_ordinary = worker.spec.config.load == "demand" and worker.status.state in ("starting", "draining")
        if is_down and not is_ordinary:
            details.append(_worker_detail(worker))
    return details


def _state(
    workload: Workload, models: list[ModelStatus], *, all_is_ready: bool, has_served: bool, has_started: bool
) -> str:
    is_serving = any(model.state in _SERVING or _is_as_it_should_be(workload, model) for model in models)
    if not models:
        is_serving = workload.workers.any_ready
    if workload.current.config.is_plain:
        has_started = has_served
    elif not has_started:
        return "starting"
    if not is_serving and not _has_usable_worker(workload):
        return "recovering" if has_started else "starting"
    if all_is_ready and all(_is_as_it_should_be(workload, model) for model in models):
        return "ready"
    return "degraded"


def _has_usable_worker(workload: Workload) -> bool:
    for config in workload.current.config.routed_workers:
        worker = workload.workers.named(config.name)
        if worker and worker.ready:
            return True
        if config.load == "demand" and not (worker and worker.status.state in ("recovering", "failed")):
            return True
    return False


def _worker_statuses(workload: Workload) -> list[WorkerStatus]:
    statuses = [worker.status for worker in workload.workers.all]
    for config in workload.current.config.worker:
        if config.load == "demand" and not workload.workers.named(config.name):
            statuses.append(WorkerStatus(name=config.name, state="unloaded"))
    return statuses


def _worker_detail(worker: Worker) -> str:
    detail = f"worker {worker.name}: {worker.status.state}"
    if worker.last_incident:
        detail += f" ({worker.last_incident.summary})"
    return detail


def _reload_status(workload: Workload, reload: Reload) -> inference_pb2.Reload:
    coming_or_going = [generation for generation in workload.generations if generation.version is not workload.current]
    replicas = [replica.status for generation in coming_or_going for replica in generation.own_replicas]
    return inference_pb2.Reload(state=reload.state, detail=reload.detail, replicas=replicas)
