"""The metrics that are read from the supervisor's latest view, and so survive a restart of the router."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shard_proto.v1.control_pb2 import View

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
        yield from _replicas(view)
        yield self._shard_memory(view)
        yield _reloads(view)
        yield from _workers(view)
        yield from _gpu_readings(view)
        yield _gpu_xids(view)

    def _shard_memory(self, view: View) -> Metric:
        memory = GaugeMetricFamily("launcher_shard_memory_bytes", "Resident host memory", labels=["replica", "rank"])
        if not self._has_local_shards:
            return memory  # their pids are those of other machines
        for replica in view.status.replicas:
            for shard in replica.shards:
                with suppress(psutil.Error):
                    resident = psutil.Process(shard.pid).memory_info().rss
                    memory.add_metric([str(replica.id), str(shard.rank)], resident)
        return memory


def _incidents(view: View) -> Metric:
    incidents = CounterMetricFamily("launcher_incidents", "Incidents", labels=["cause", "process"])
    for each in view.incident_counts:
        incidents.add_metric([each.cause, each.process], each.count)
    return incidents


def _remedies(view: View) -> Metric:
    remedies = GaugeMetricFamily("launcher_remedy", "1 for each remedy in force", labels=["setting", "value"])
    for remedy in view.status.remedies:
        remedies.add_metric([remedy.setting, remedy.value], 1)
    return remedies


def _replicas(view: View) -> Iterator[Metric]:
    ready = GaugeMetricFamily("launcher_replica_ready", "1 while a replica serves", labels=["replica"])
    restarts = CounterMetricFamily("launcher_replica_restarts", "Restarts of a replica", labels=["replica"])
    for replica in view.status.replicas:
        ready.add_metric([str(replica.id)], replica.state == "ready")
        restarts.add_metric([str(replica.id)], replica.restarts)
    yield ready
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
        if worker.state != "exited":  # its work is done, which should raise no alert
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
