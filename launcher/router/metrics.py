"""Everything that /metrics shows."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.router.requests.errors import Kind
from launcher.router.requests.job import Job
from shard_proto.v1.control_pb2 import ReplicaId, View
from shard_proto.v1.engine_pb2 import StepOutput

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)

_OUTCOMES = (Kind.INVALID, Kind.NOT_FOUND, Kind.OVERLOADED, Kind.FAILED, Kind.UNAVAILABLE)
_GPU_GAUGES = {
    "memory_used": ("memory_used_bytes", "GPU memory in use, by any process"),
    "memory_total": ("memory_total_bytes", "GPU memory"),
    "utilization": ("utilization_ratio", "Share of the time in which a kernel ran"),
    "temperature": ("temperature_celsius", "GPU temperature"),
    "power": ("power_watts", "GPU power draw"),
}


class Metrics:
    def __init__(self, view: Callable[[], View], *, local: bool) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        registry.register(_Supervision(view, local))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"launcher_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"launcher_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"launcher_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Generation requests, by how they ended", "outcome")
        for outcome in ("finished", "cancelled", *(kind.name.lower() for kind in _OUTCOMES)):
            self.requests.labels(outcome)  # or the first of each would not show as an increase
        self.prompt_tokens = counter("prompt_tokens", "Tokens in accepted prompts")
        self.migrated = counter("migrated_requests", "Requests submitted again after their replica was lost")
        self.live = gauge("requests_live", "Requests in the server, in any state")
        self.held = gauge("requests_held", "Requests waiting in the router for a replica")
        self.duration = histogram("request_duration", "From arrival to the last token")
        self.recovery = histogram("recovery", "From losing a replica to having it back")
        self._generated = counter("generated_tokens", "Tokens generated")
        self._per_step = {
            "preemptions": counter("preemptions", "Requests that gave up their cache pages to older ones"),
            "reused_tokens": counter("reused_tokens", "Tokens found in the prefix cache"),
            "drafted_tokens": counter("drafted_tokens", "Tokens guessed by prompt lookup"),
            "accepted_tokens": counter("accepted_tokens", "Guessed tokens that were right"),
        }
        self._first_token = histogram("time_to_first_token", "From arrival to the first token")
        self._between_tokens = histogram("inter_token", "Between two tokens of a request")
        self._steps: dict[int, dict[int, StepOutput]] = {}  # by replica and generation
        self._by_replica = {
            "running": gauge("requests_running", "Requests in a replica's batch", "replica"),
            "waiting": gauge("requests_waiting", "Requests queued in a replica", "replica"),
            "cache_usage": gauge("cache_usage_ratio", "Share of a replica's KV cache that requests hold", "replica"),
        }

    def forget(self, replica: ReplicaId) -> None:
        self._steps.get(replica.index, {}).pop(replica.generation, None)

    def observe_step(self, replica: ReplicaId, output: StepOutput) -> None:
        if replica.index not in self._steps:
            self._steps[replica.index] = {}
            for name, gauge in self._by_replica.items():
                gauge.labels(replica.index).set_function(partial(self._latest, replica.index, name))
        self._steps[replica.index][replica.generation] = output
        for name, counter in self._per_step.items():
            if count := getattr(output, name):
                counter.inc(count)

    def observe_token(self, job: Job) -> None:
        now = time.monotonic()
        (self._between_tokens if job.generated else self._first_token).observe(now - job.last_token_at)
        job.last_token_at = now
        self._generated.inc()

    def _latest(self, replica: int, name: str) -> float:
        values = [getattr(step, name) for step in self._steps[replica].values()]  # two during a reload
        return float(max(values, default=0) if name == "cache_usage" else sum(values))


class _Supervision(Collector):
    """The supervisor's figures, which survive a restart of the router."""

    def __init__(self, view: Callable[[], View], local: bool) -> None:
        self._view, self._local = view, local  # whether the shards' pids are this machine's

    def collect(self) -> Iterator[Metric]:
        view = self._view()
        incidents = CounterMetricFamily("launcher_incidents", "Incidents", labels=["cause", "process"])
        for each in view.incident_counts:
            incidents.add_metric([each.cause, each.process], each.count)
        remedies = GaugeMetricFamily("launcher_remedy", "1 for each remedy in force", labels=["setting", "value"])
        for remedy in view.status.remedies:
            remedies.add_metric([remedy.setting, remedy.value], 1)
        ready = GaugeMetricFamily("launcher_replica_ready", "1 while a replica serves", labels=["replica"])
        restarts = CounterMetricFamily("launcher_replica_restarts", "Restarts of a replica", labels=["replica"])
        memory = GaugeMetricFamily("launcher_shard_memory_bytes", "Resident host memory", labels=["replica", "rank"])
        for replica in view.status.replicas:
            ready.add_metric([str(replica.id)], replica.state == "ready")
            restarts.add_metric([str(replica.id)], replica.restarts)
            for shard in replica.shards if self._local else ():
                with suppress(psutil.Error):
                    memory.add_metric([str(replica.id), str(shard.rank)], psutil.Process(shard.pid).memory_info().rss)
        reloads = CounterMetricFamily("launcher_reloads", "Reloads, by how they ended", labels=["outcome"])
        for outcome in ("done", "failed"):
            reloads.add_metric([outcome], view.reloads.get(outcome, 0))
        yield from (incidents, remedies, ready, restarts, memory, reloads)
        yield from _worker_metrics(view)
        yield from _gpu_metrics(view)


def _worker_metrics(view: View) -> Iterator[Metric]:
    ready = GaugeMetricFamily("launcher_worker_ready", "1 while a worker is ready", labels=["worker"])
    restarts = CounterMetricFamily("launcher_worker_restarts", "Restarts of a worker", labels=["worker"])
    for worker in view.status.workers:
        if worker.state != "exited":  # its work is done, which should raise no alert
            ready.add_metric([worker.name], worker.state == "ready")
        restarts.add_metric([worker.name], worker.restarts)
    yield from (ready, restarts)


def _gpu_metrics(view: View) -> Iterator[Metric]:
    for field, (name, meaning) in _GPU_GAUGES.items():
        gauge = GaugeMetricFamily(f"launcher_gpu_{name}", meaning, labels=["gpu"])
        for gpu in view.gpus:
            if gpu.HasField(field):  # type: ignore[arg-type]
                gauge.add_metric([gpu.uuid], getattr(gpu, field))
        yield gauge
    xids = CounterMetricFamily("launcher_gpu_xids", "Xid errors from the driver", labels=["gpu", "xid"])
    for gpu in view.gpus:
        for number, count in gpu.xids.items():
            xids.add_metric([gpu.uuid, str(number)], count)
    yield xids
