"""The metrics that are read from the supervisor's latest view, and so survive a restart of the router."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.router.memory_figures import with_memory_figures
from shard_proto.causes import Cause
from shard_proto.v1.control_pb2 import View

_ROLES_OF_THE_HOST = ("router", "helper", "worker")
_ROLES_OF_A_MODEL = ("shard", "placer")
_MODEL_STATES = ("starting", "ready", "degraded", "recovering", "draining", "unloaded", "failed")
_REPLICA_STATES = ("starting", "ready", "recovering", "draining", "drained", "failed")
# The field of a GpuSample, the metric's name, and its meaning.
_GPU_GAUGES = (
    ("memory_used", "launcher_gpu_memory_used_bytes", "GPU memory in use, by any process"),
    ("memory_total", "launcher_gpu_memory_total_bytes", "GPU memory"),
    ("utilization", "launcher_gpu_utilization_ratio", "Share of the time in which a kernel ran"),
    ("temperature", "launcher_gpu_temperature_celsius", "GPU temperature"),
    ("power", "launcher_gpu_power_watts", "GPU power draw"),
)


class SupervisorMetrics(Collector):
    def __init__(self, view: Callable[[], View], *, has_local_shards: bool) -> None:
        self._view = view
        self._has_local_shards = has_local_shards

    def collect(self) -> Iterator[Metric]:
        view = self._view()
        yield _incidents(view)
        yield _remedies(view)
        yield _models(view)
        yield from _replicas(view)
        yield self._shard_memory(view)
        yield _reloads(view)
        yield from _workers(view)
        yield from _gpu_readings(view)
        yield _gpu_xids(view)

    def _shard_memory(self, view: View) -> Metric:
        labels = ["model", "replica", "rank"]
        memory = GaugeMetricFamily("launcher_shard_memory_bytes", "Resident host memory", labels=labels)
        for replica in with_memory_figures(view.status, has_local_shards=self._has_local_shards).replicas:
            for shard in replica.shards:
                if shard.HasField("memory_bytes"):
                    memory.add_metric([replica.model, str(replica.id), str(shard.rank)], shard.memory_bytes)
        return memory


def _incidents(view: View) -> Metric:
    """A series that starts at 0 shows its first incident as an increase."""
    sources = [(role, "") for role in _ROLES_OF_THE_HOST]
    models = [model.name for model in view.status.models] or [""]
    sources += [(role, model) for model in models for role in _ROLES_OF_A_MODEL]
    counts = {(cause.value, role, model): 0 for cause in Cause for role, model in sources}
    counts |= {(each.cause, each.process, each.model): each.count for each in view.incident_counts}
    incidents = CounterMetricFamily("launcher_incidents", "Incidents", labels=["cause", "process", "model"])
    for labels, count in counts.items():
        incidents.add_metric(labels, count)
    return incidents


def _remedies(view: View) -> Metric:
    remedies = GaugeMetricFamily("launcher_remedy", "1 for each remedy in force", labels=["model", "setting", "value"])
    for remedy in view.status.remedies:
        remedies.add_metric([remedy.model, remedy.setting, remedy.value], 1)
    return remedies


def _models(view: View) -> Metric:
    states = GaugeMetricFamily("launcher_model_state", "1 for the state that a model is in", labels=["model", "state"])
    routed = {destination.name for destination in view.intake.destinations if destination.url}
    current = {worker.name: worker.state for worker in view.status.workers if worker.name in routed}
    current |= {model.name: model.state for model in view.status.models}
    for name, current_state in current.items():
        for state in _MODEL_STATES:
            states.add_metric([name, state], state == current_state)
    return states


def _replicas(view: View) -> Iterator[Metric]:
    ready = GaugeMetricFamily("launcher_replica_ready", "1 while a replica serves", labels=["model", "replica"])
    restarts = CounterMetricFamily("launcher_replica_restarts", "Restarts of a replica", labels=["model", "replica"])
    states = GaugeMetricFamily(
        "launcher_replica_state", "1 for the state that a replica is in", labels=["model", "replica", "state"]
    )
    for replica in view.status.replicas:
        labels = [replica.model, str(replica.id)]
        if replica.state != "drained":  # it is not meant to run, which should raise no alert
            ready.add_metric(labels, replica.state in ("ready", "draining"))
        restarts.add_metric(labels, replica.restarts)
        for state in _REPLICA_STATES:
            states.add_metric([*labels, state], state == replica.state)
    yield ready
    yield states
    yield restarts


def _reloads(view: View) -> Metric:
    reloads = CounterMetricFamily("launcher_reloads", "Reloads, by how they ended", labels=["outcome"])
    for outcome in ("done", "failed"):
        reloads.add_metric([outcome], view.reloads.get(outcome, 0))
    return reloads


def _workers(view: View) -> Iterator[Metric]:
    ready = GaugeMetricFamily("launcher_worker_ready", "1 while a worker is ready", labels=["worker"])
    restarts = CounterMetricFamily("launcher_worker_restarts", "Restarts of a worker", labels=["worker"])
    for worker in view.status.workers:
        if worker.state not in ("exited", "unloaded"):  # it is not meant to run, which should raise no alert
            ready.add_metric([worker.name], worker.state == "ready")
        restarts.add_metric([worker.name], worker.restarts)
    yield ready
    yield restarts


def _gpu_readings(view: View) -> Iterator[Metric]:
    for field, name, meaning in _GPU_GAUGES:
        gauge = GaugeMetricFamily(name, meaning, labels=["gpu"])
        for gpu in view.gpus:
            if gpu.HasField(field):  # type: ignore[arg-type]
                gauge.add_metric([gpu.uuid], getattr(gpu, field))
        yield gauge


def _gpu_xids(view: View) -> Metric:
    xids = CounterMetricFamily("launcher_gpu_xids", "Xid errors from the driver", labels=["gpu", "xid"])
    for gpu in view.gpus:
        for xid, count in gpu.xids.items():
            xids.add_metric([gpu.uuid, str(xid)], count)
    return xids
