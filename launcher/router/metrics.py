"""What /metrics shows: the figures that the router counts itself, and those of `supervisor_metrics`."""

import logging
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge

from launcher.router.answers.job import Job
from launcher.router.counters import Cell, Histogram, LastingCounters
from launcher.router.request_log import RequestLog
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.supervisor_metrics import SupervisorMetrics
from shard_proto.v1.control_pb2 import View
from shard_proto.v1.engine_pb2 import StepOutput

log = logging.getLogger(__name__)

_OUTCOMES = ("finished", "cancelled", *(kind.label for kind in ErrorKind))
_LOG_A_LIMIT_EVERY = 1.0  # seconds


class Metrics:
    def __init__(self, view: Callable[[], View], counters_file: str, *, local: bool) -> None:
        """`local` says that the shards run on this machine, where their memory can be read."""
        self._lasting = LastingCounters(counters_file)
        self.registry = CollectorRegistry()
        self.registry.register(SupervisorMetrics(view, has_local_shards=local))
        self.registry.register(self._lasting)

        counters = self._lasting.counters
        self.requests = counters(
            "launcher_requests", "Generation requests and refused ones, by how they ended", "outcome", _OUTCOMES
        )
        self._refusals = counters("launcher_refusals", "Clients refused or dropped at a limit", "limit", list(Limit))
        self._refusal_logged_at: dict[Limit, float] = {}
        self.log = RequestLog(time.monotonic)
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in accepted prompts")
        self.migrated = self._counter("migrated_requests", "Requests submitted again after their replica was lost")
        self.taken_over = self._counter("taken_over_requests", "Requests that went on after their router was lost")
        self._lost = self._counter("lost_requests", "Requests whose connections ended with their router")
        self.unkept_calls = self._lasting.cell()  # live ones on connections that cannot outlive this router
        self.live = self._gauge("requests_live", "Requests in the server, in any state")
        self.held = self._gauge("requests_held", "Requests waiting in the router for a replica")
        self.connections = self._gauge("http_connections", "Open HTTP connections")
        self.request_memory = self._gauge("request_memory_bytes", "Memory that the router holds for requests")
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
        # By a replica's index and then its endpoint, since two replicas have the same index during a reload.
        # The gauges read from here when they are scraped, so that a step costs only an assignment.
        self._latest_steps: dict[int, dict[str, StepOutput]] = {}

        if cut := int(self.unkept_calls.value):
            self.unkept_calls.add(-cut)
            self.note_lost(cut, "their gRPC or TLS connections ended with the last router; their clients can resume")

    def note_lost(self, count: int, reason: str, request_id: str | None = None) -> None:
        self._lost.add(count)
        log.error("requests were cut off", extra={"count": count, "reason": reason, "request_id": request_id})

    def note_error(self, error: RequestError, route: str) -> None:
        """For every error that a client is sent."""
        if error.limit:
            self.note_refusal(error.limit, str(error))
        if error.is_counted:
            return
        self.requests[error.kind.label].add()
        if not error.limit:
            self.log.refused(error, route)

    def note_refusal(self, limit: Limit, reason: str) -> None:
        """Counts each, but logs only one a second, since a flood of clients must not become a flood of lines."""
        refusals = self._refusals[limit]
        refusals.add()
        now = time.monotonic()
        if now - self._refusal_logged_at.get(limit, 0.0) >= _LOG_A_LIMIT_EVERY:
            self._refusal_logged_at[limit] = now
            log.warning("a client met a limit", extra={"limit": limit, "reason": reason, "total": int(refusals.value)})

    def observe_step(self, index: int, endpoint: str, output: StepOutput) -> None:
        if index not in self._latest_steps:
            self._add_replica_gauges(index)
        self._latest_steps[index][endpoint] = output
        for field, counter in self._counters_by_step_field.items():
            if count := getattr(output, field):
                counter.add(count)

    def observe_token(self, job: Job) -> None:
        """Call it before the job has the token. It moves the job's `last_token_at`."""
        now = time.monotonic()
        histogram = self._between_tokens if job.generated else self._first_token
        histogram.observe(now - job.last_token_at)
        job.last_token_at = now
        self._generated.add()

    def forget_replica(self, index: int, endpoint: str) -> None:
        self._latest_steps.get(index, {}).pop(endpoint, None)

    def _add_replica_gauges(self, index: int) -> None:
        self._latest_steps[index] = {}
        steps = self._latest_steps[index].values()  # a live view
        self._running.labels(index).set_function(lambda: sum(step.running for step in steps))
        self._waiting.labels(index).set_function(lambda: sum(step.waiting for step in steps))
        self._cache_usage.labels(index).set_function(lambda: max((step.cache_usage for step in steps), default=0))

    def _counter(self, name: str, meaning: str) -> Cell:
        return self._lasting.counter(f"launcher_{name}", meaning)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"launcher_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return self._lasting.histogram(f"launcher_{name}_seconds", meaning)
