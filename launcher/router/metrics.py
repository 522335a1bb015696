"""What /metrics shows: the figures that the router counts itself, and those of `supervisor_metrics`."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from launcher.router.requests.errors import ErrorKind
from launcher.router.requests.job import Job
from launcher.router.supervisor_metrics import SupervisorMetrics
from shard_proto.v1.control_pb2 import ReplicaId, View
from shard_proto.v1.engine_pb2 import StepOutput

_BUCKETS_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
# A request that is unauthorized or too large is refused before it is counted.
_OUTCOMES = (
    "finished",
    "cancelled",
    ErrorKind.INVALID.label,
    ErrorKind.NOT_FOUND.label,
    ErrorKind.OVERLOADED.label,
    ErrorKind.FAILED.label,
    ErrorKind.UNAVAILABLE.label,
)


class Metrics:
    def __init__(self, view: Callable[[], View], *, local: bool) -> None:
        """`local` says that the shards run on this machine, where their memory can be read."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(SupervisorMetrics(view, has_local_shards=local))

        self.requests = self._counter("requests", "Generation requests, by how they ended", "outcome")
        for outcome in _OUTCOMES:
            self.requests.labels(outcome)  # from zero, or the first of each would not show as an increase
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in accepted prompts")
        self.migrated = self._counter("migrated_requests", "Requests submitted again after their replica was lost")
        self.live = self._gauge("requests_live", "Requests in the server, in any state")
        self.held = self._gauge("requests_held", "Requests waiting in the router for a replica")
        self.duration = self._histogram("request_duration", "From arrival to the last token")
        self.recovery = self._histogram("recovery", "From losing a replica to having it back")
        self._generated = self._counter("generated_tokens", "Tokens generated")
        self._counters_by_step_field = {
            "preemptions": self._counter("preemptions", "Requests that gave up their cache pages to older ones"),
            "reused_tokens": self._counter("reused_tokens", "Tokens found in the prefix cache"),
            "drafted_tokens": self._counter("drafted_tokens", "Tokens guessed by prompt lookup"),
            "accepted_tokens": self._counter("accepted_tokens", "Guessed tokens that were right"),
        }
        self._first_token = self._histogram("time_to_first_token", "From arrival to the first token")
        self._between_tokens = self._histogram("inter_token", "Between two tokens of a request")
        self._running = self._gauge("requests_running", "Requests in a replica's batch", "replica")
        self._waiting = self._gauge("requests_waiting", "Requests queued in a replica", "replica")
        self._cache_usage = self._gauge(
            "cache_usage_ratio", "Share of a replica's KV cache that requests hold", "replica"
        )
        # By a replica's index and then its generation, since two replicas have the same index during a reload.
        # The gauges read from here when they are scraped, so that a step costs only an assignment.
        self._latest_steps: dict[int, dict[int, StepOutput]] = {}

    def observe_step(self, replica: ReplicaId, output: StepOutput) -> None:
        if replica.index not in self._latest_steps:
            self._add_replica_gauges(replica.index)
        self._latest_steps[replica.index][replica.generation] = output
        for field, counter in self._counters_by_step_field.items():
            if count := getattr(output, field):
                counter.inc(count)

    def observe_token(self, job: Job) -> None:
        """Call it before the job has the token. It moves the job's `last_token_at`."""
        now = time.monotonic()
        histogram = self._between_tokens if job.generated else self._first_token
        histogram.observe(now - job.last_token_at)
        job.last_token_at = now
        self._generated.inc()

    def forget_replica(self, replica: ReplicaId) -> None:
        self._latest_steps.get(replica.index, {}).pop(replica.generation, None)

    def _add_replica_gauges(self, index: int) -> None:
        self._latest_steps[index] = {}
        steps = self._latest_steps[index].values()  # a live view
        self._running.labels(index).set_function(lambda: sum(step.running for step in steps))
        self._waiting.labels(index).set_function(lambda: sum(step.waiting for step in steps))
        self._cache_usage.labels(index).set_function(lambda: max((step.cache_usage for step in steps), default=0))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"launcher_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"launcher_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"launcher_{name}_seconds", meaning, buckets=_BUCKETS_SECONDS, registry=self.registry)
