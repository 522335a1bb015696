"""One OpenTelemetry span per request. It is made when the request ends, so tokens cost nothing more."""

import threading
import time
from typing import Any

from launcher.router.requests.job import Job
from launcher.router.requests.request import Caller
from shard_proto import VERSION


class Tracing:
    def __init__(self) -> None:
        self._endpoint: str | None = None
        self._provider: Any = None

    def send_to(self, endpoint: str | None) -> None:
        if endpoint == self._endpoint:
            return
        self.close(0)
        self._endpoint, self._provider = endpoint, None
        if not endpoint:
            return
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        ours = Resource.create({"service.name": "shardkeeper", "service.version": VERSION})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))

    def close(self, patience: float) -> None:
        """Sends what is left, from a thread, because the collector may not answer."""
        if self._provider:
            (sending := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
            sending.join(patience)

    def record(self, job: Job, caller: Caller, outcome: str) -> str | None:
        """Returns the trace's id."""
        if not self._provider:
            return None
        from opentelemetry import propagate, trace

        offset = time.time_ns() - time.monotonic_ns()
        span = self._provider.get_tracer("shardkeeper").start_span(
            "generate",
            propagate.extract({"traceparent": caller.traceparent} if caller.traceparent else {}),
            trace.SpanKind.SERVER,
            {
                "gen_ai.response.id": job.request.id,
                "gen_ai.response.model": job.generation.name,
                "gen_ai.usage.input_tokens": len(job.prompt),
                "gen_ai.usage.output_tokens": len(job.generated),
                "launcher.outcome": outcome,
            },
            start_time=offset + int(job.began * 1e9),
        )
        events = [("resubmitted" if attempt else "submitted", at) for attempt, at in enumerate(job.submitted_at)]
        for name, at in [*events, *[("first token", job.first_token_at)] * bool(job.generated)]:
            span.add_event(name, timestamp=offset + int(at * 1e9))
        if outcome not in ("finished", "cancelled"):
            span.set_status(trace.StatusCode.ERROR)
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)
