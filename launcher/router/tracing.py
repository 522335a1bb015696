"""One OpenTelemetry span per request. It is made when the request ends, so tokens cost nothing more.

OpenTelemetry is imported only once there is an endpoint, since it comes with the extra `tracing`.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from launcher.router.answers.answer import Answer
from launcher.router.answers.job import Job
from launcher.router.requests.request import Caller
from shard_proto import VERSION

_TRACES_PATH = "/v1/traces"


class Tracing:
    def __init__(self) -> None:
        self._endpoint: str | None = None
        self._provider: Any = None  # a TracerProvider while there is an endpoint

    def send_to(self, endpoint: str | None) -> None:
        if endpoint == self._endpoint:
            return
        self.close(timeout=0)
        self._endpoint = endpoint
        self._provider = _new_provider(endpoint) if endpoint else None

    def close(self, timeout: float) -> None:
        """Sends what is left, from a thread, because the collector may not answer."""
        if not self._provider:
            return
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(timeout)

    def record(self, answer: Answer, job: Job, caller: Caller, outcome: str) -> str | None:
        """Returns the trace's id, or None if tracing is off."""
        if not self._provider:
            return None
        attributes: dict[str, str | int] = {
            "gen_ai.response.id": answer.call.id,
            "gen_ai.response.model": answer.call.model_name,
            "gen_ai.usage.input_tokens": len(job.prompt.tokens),
            "gen_ai.usage.output_tokens": len(job.generated),
        }
        return self.record_span("generate", attributes, answer.arrived_at, _span_events(job), caller, outcome)

    def record_span(
        self,
        name: str,
        attributes: Mapping[str, str | int],
        arrived_at: float,
        events: Iterable[tuple[str, float]],
        caller: Caller,
        outcome: str,
    ) -> str | None:
        """For a request of any kind. Its times are on the monotonic clock."""
        if not self._provider:
            return None
        from opentelemetry import propagate, trace

        clock_offset_ns = time.time_ns() - time.monotonic_ns()

        def wall_clock_ns(monotonic: float) -> int:
            return clock_offset_ns + int(monotonic * 1e9)

        headers = {"traceparent": caller.traceparent} if caller.traceparent else {}
        span = self._provider.get_tracer("shardkeeper").start_span(
            name,
            context=propagate.extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes={**attributes, "launcher.outcome": outcome},
            start_time=wall_clock_ns(arrived_at),
        )
        if caller.key.name:
            span.set_attribute("launcher.key", caller.key.name)
        for event, moment in events:
            span.add_event(event, timestamp=wall_clock_ns(moment))
        if outcome not in ("finished", "cancelled"):
            span.set_status(trace.StatusCode.ERROR)
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)


def _span_events(job: Job) -> Iterator[tuple[str, float]]:
    for index, moment in enumerate(job.submitted_at):
        name = "resubmitted" if index else "submitted"
        yield name, moment
    if job.generated:
        yield "first token", job.first_token_at


def _new_provider(endpoint: str) -> Any:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = Resource.create({"service.name": "shardkeeper", "service.version": VERSION})
    from_environment = OTELResourceDetector().detect()
    provider = TracerProvider(resource=defaults.merge(from_environment), shutdown_on_exit=False)
    url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    return provider
