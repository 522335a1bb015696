"""What /metrics shows: the figures that the router counts itself, and those of `supervisor_metrics`."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.router.answers.job import Job
from launcher.router.counters import Block, LastingCounters
from launcher.router.request_log import RequestLog
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.requests.key import ANYONE, Key
from launcher.router.supervisor_metrics import SupervisorMetrics
from shard_proto.v1.control_pb2 import View
from shard_proto.v1.engine_pb2 import StepOutput

log = logging.getLogger(__name__)

_OUTCOMES = ("finished", "cancelled", *(kind.label for kind in ErrorKind))
_LOG_A_LIMIT_EVERY = 1.0  # seconds
_NO_MODEL = ""  # the label of requests that were refused before their model was known
# A key's other series are shown only once they have counted, since a server may have many keys.
_USUAL_FOR_A_KEY = ("finished", ErrorKind.FORBIDDEN.label, ErrorKind.OVERLOADED.label, Limit.KEY_REQUESTS)
# By name, what each of a model's metrics means.
_STEP_COUNTERS = {  # these are also fields of a StepOutput
    "preemptions": "Requests that gave up their cache pages to older or more urgent ones",
    "reused_tokens": "Tokens found in the prefix cache",
    "drafted_tokens": "Tokens guessed by prompt lookup",
    "accepted_tokens": "Guessed tokens that were right",
}
_COUNTERS = {
    "prompt_tokens": "Tokens in accepted prompts",
    "generated_tokens": "Tokens generated",
    "migrated_requests": "Requests submitted again after their replica was lost",
    "taken_over_requests": "Requests that went on after their router was lost",
    **_STEP_COUNTERS,
}
_HISTOGRAMS = {
    "request_duration": "From arrival to the last token",
    "recovery": "From losing a replica to having it back",
    "time_to_first_token": "From arrival to the first token",
    "inter_token": "Between two tokens of a request",
}


class ModelMetrics:
    """Those of one model, or of one routed worker."""

    def __init__(self, block: Block) -> None:
        self.requests = block.cells(_OUTCOMES)
        self.counters = block.cells(list(_COUNTERS))
        self.histograms = {name: block.histogram() for name in _HISTOGRAMS}
        self.prompt_tokens = self.counters["prompt_tokens"]
        self.migrated = self.counters["migrated_requests"]
        self.taken_over = self.counters["taken_over_requests"]
        self.duration = self.histograms["request_duration"]
        self.recovery = self.histograms["recovery"]
        self._generated = self.counters["generated_tokens"]
        self._first_token = self.histograms["time_to_first_token"]
        self._between_tokens = self.histograms["inter_token"]
        # By a replica's id and then its endpoint, since two replicas have the same id during a reload.
        # The gauges read from here when they are scraped, so that a step costs only an assignment.
        self.latest_steps: defaultdict[int, dict[str, StepOutput]] = defaultdict(dict)

    def observe_step(self, replica: int, endpoint: str, output: StepOutput) -> None:
        self.latest_steps[replica][endpoint] = output
        for field in _STEP_COUNTERS:
            if count := getattr(output, field):
                self.counters[field].add(count)

    def observe_token(self, job: Job) -> None:
        """Call it before the job has the token. It moves the job's `last_token_at`."""
        now = time.monotonic()
        histogram = self._between_tokens if job.generated else self._first_token
        histogram.observe(now - job.last_token_at)
        job.last_token_at = now
        self._generated.add()

    def forget_replica(self, replica: int, endpoint: str) -> None:
        self.latest_steps.get(replica, {}).pop(endpoint, None)


class KeyMetrics:
    """Those of one key. A request counts once, however many choices or inputs it has."""

    def __init__(self, block: Block) -> None:
        self.requests = block.cells(_OUTCOMES)
        self.refusals = block.cells(list(Limit))
        self.prompt_tokens = block.cell()
        self.generated_tokens = block.cell()
        self.live = 0  # each router counts anew, as it takes the last one's requests in


class Metrics(Collector):
    def __init__(self, view: Callable[[], View], counters_file: str, *, local: bool) -> None:
        """`local` says that the shards run on this machine, where their memory can be read."""
        self._view = view
        self._lasting = LastingCounters(counters_file)
        self._by_model: dict[str, ModelMetrics] = {}
        self._by_key: dict[str | None, KeyMetrics] = {}
        self.key_names: Sequence[str] = ()  # the service sets it
        self.registry = CollectorRegistry()
        self.registry.register(SupervisorMetrics(view, has_local_shards=local))
        self.registry.register(self)

        block = self._lasting.block("server")
        self._refusals = block.cells(list(Limit))
        self._lost = block.cell()
        self.unkept_calls = block.cell()  # live ones on connections that cannot outlive this router
        self._refusal_logged_at: dict[tuple[Limit, str | None], float] = {}
        self.log = RequestLog(time.monotonic)
        self.connections = self._gauge("http_connections", "Open HTTP connections")
        self.request_memory = self._gauge("request_memory_bytes", "Memory that the router holds for requests")
        # The service sets these two, which go by the name of a model.
        self.live: Counter[str] = Counter()
        self.count_held: Callable[[str], int] = lambda _: 0

        if cut := int(self.unkept_calls.value):
            self.unkept_calls.add(-cut)
            self.note_lost(cut, "their gRPC or TLS connections ended with the last router; their clients can resume")

    def of(self, name: str) -> ModelMetrics:
        if name not in self._by_model:
            self._by_model[name] = ModelMetrics(self._lasting.block(f"model {name}"))
        return self._by_model[name]

    def of_key(self, name: str | None) -> KeyMetrics:
        """What is counted without a key is never shown."""
        if name not in self._by_key:
            self._by_key[name] = KeyMetrics(self._lasting.block(f"key {name or ''}"))
        return self._by_key[name]

    def note_lost(self, count: int, reason: str, request_id: str | None = None) -> None:
        self._lost.add(count)
        log.error("requests were cut off", extra={"count": count, "reason": reason, "request_id": request_id})

    def note_error(self, error: RequestError, route: str, key: Key) -> None:
        """For every error that a client is sent."""
        if error.limit:
            self.note_refusal(error.limit, str(error), key)
        if error.is_counted:
            return
        self.of(self._owner_of_refusals).requests[error.kind.label].add()
        self.of_key(key.name).requests[error.kind.label].add()
        if not error.limit:
            self.log.refused(error, route, key)

    def note_refusal(self, limit: Limit, reason: str, key: Key = ANYONE) -> None:
        """Counts each, but logs one a second for each key, since a flood must not become a flood of lines."""
        refusals = self._refusals[limit]
        refusals.add()
        self.of_key(key.name).refusals[limit].add()
        now = time.monotonic()
        if now - self._refusal_logged_at.get((limit, key.name), 0.0) >= _LOG_A_LIMIT_EVERY:
            self._refusal_logged_at[limit, key.name] = now
            fields = {"limit": limit, **key.log_fields, "reason": reason, "total": int(refusals.value)}
            log.warning("a client met a limit", extra=fields)

    def collect(self) -> Iterator[Metric]:
        """Each counter is shown from zero, or the first of each would not show as an increase."""
        refusals = CounterMetricFamily("launcher_refusals", "Clients refused or dropped at a limit", labels=["limit"])
        for limit, cell in self._refusals.items():
            refusals.add_metric([str(limit)], cell.value)
        yield refusals
        meaning = "Requests whose connections ended with their router"
        yield CounterMetricFamily("launcher_lost_requests", meaning, self._lost.value)

        with_requests = +self.live  # a reload may have removed one of these
        names = list(dict.fromkeys([*self._destinations, *with_requests])) or [_NO_MODEL]
        models = {name: self.of(name) for name in names}
        yield _requests({**models, self._owner_of_refusals: self.of(self._owner_of_refusals)})
        yield from _counters_and_histograms(models)
        yield _by_model("requests_live", "Requests in the server, in any state", names, self.live.__getitem__)
        yield _by_model("requests_held", "Requests waiting in the router for a replica", names, self.count_held)
        yield from _replica_gauges(models)

        busy_keys = [name for name, metrics in self._by_key.items() if name and metrics.live]  # likewise
        if keys := {name: self.of_key(name) for name in (*self.key_names, *busy_keys)}:
            yield from _key_series(keys)

    @property
    def _destinations(self) -> list[str]:
        return [destination.name for destination in self._view().intake.destinations]

    @property
    def _owner_of_refusals(self) -> str:
        names = self._destinations
        return names[0] if len(names) == 1 else _NO_MODEL

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"launcher_{name}", meaning, registry=self.registry)


def _requests(models: Mapping[str, ModelMetrics]) -> Metric:
    meaning = "Requests for a model, and refused ones, by how they ended"
    requests = CounterMetricFamily("launcher_requests", meaning, labels=["model", "outcome"])
    for model, metrics in models.items():
        for outcome, cell in metrics.requests.items():
            requests.add_metric([model, outcome], cell.value)
    return requests


def _counters_and_histograms(models: Mapping[str, ModelMetrics]) -> Iterator[Metric]:
    for name, meaning in _COUNTERS.items():
        counter = CounterMetricFamily(f"launcher_{name}", meaning, labels=["model"])
        for model, metrics in models.items():
            counter.add_metric([model], metrics.counters[name].value)
        yield counter
    for name, meaning in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"launcher_{name}_seconds", meaning, labels=["model"])
        for model, metrics in models.items():
            histogram.add_metric([model], metrics.histograms[name].buckets, metrics.histograms[name].total)
        yield histogram


def _key_series(keys: Mapping[str, KeyMetrics]) -> list[Metric]:
    meaning = "A key's requests, by how they ended"
    requests = CounterMetricFamily("launcher_key_requests", meaning, labels=["key", "outcome"])
    meaning = "A key's requests that were refused at a limit"
    refusals = CounterMetricFamily("launcher_key_refusals", meaning, labels=["key", "limit"])
    prompts = CounterMetricFamily("launcher_key_prompt_tokens", "Tokens in a key's accepted prompts", labels=["key"])
    generated = CounterMetricFamily("launcher_key_generated_tokens", "Tokens generated for a key", labels=["key"])
    live = GaugeMetricFamily("launcher_key_requests_live", "A key's requests in the server", labels=["key"])
    for key, metrics in keys.items():
        for family, cells in ((requests, metrics.requests), (refusals, metrics.refusals)):
            for label, cell in cells.items():
                if cell.value or label in _USUAL_FOR_A_KEY:
                    family.add_metric([key, str(label)], cell.value)
        prompts.add_metric([key], metrics.prompt_tokens.value)
        generated.add_metric([key], metrics.generated_tokens.value)
        live.add_metric([key], metrics.live)
    return [requests, refusals, prompts, generated, live]


def _by_model(name: str, meaning: str, models: Sequence[str], count: Callable[[str], int]) -> Metric:
    gauge = GaugeMetricFamily(f"launcher_{name}", meaning, labels=["model"])
    for model in models:
        gauge.add_metric([model], count(model))
    return gauge


def _replica_gauges(models: Mapping[str, ModelMetrics]) -> list[Metric]:
    labels = ["model", "replica"]
    running = GaugeMetricFamily("launcher_requests_running", "Requests in a replica's batch", labels=labels)
    waiting = GaugeMetricFamily("launcher_requests_waiting", "Requests queued in a replica", labels=labels)
    meaning = "Share of a replica's KV cache that requests hold"
    cache_usage = GaugeMetricFamily("launcher_cache_usage_ratio", meaning, labels=labels)
    for model, metrics in models.items():
        for replica, by_endpoint in metrics.latest_steps.items():
            steps = by_endpoint.values()
            running.add_metric([model, str(replica)], sum(step.running for step in steps))
            waiting.add_metric([model, str(replica)], sum(step.waiting for step in steps))
            cache_usage.add_metric([model, str(replica)], max((step.cache_usage for step in steps), default=0))
    return [running, waiting, cache_usage]
