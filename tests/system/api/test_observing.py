"""Request ids, traces and the live view."""

import os
import pty
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import LAUNCHER

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


class _CollectSpans(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for scope in resource.scope_spans:
                self.server.spans.extend(scope.spans)
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def collector():
    """An OTLP endpoint that keeps the `spans` that it is sent."""
    with HTTPServer(("127.0.0.1", 0), _CollectSpans) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        yield server
        server.shutdown()


def test_a_request_can_be_followed_from_its_client_to_the_log_and_the_collector(launch, collector):
    settings = {"log.otlp_endpoint": f"http://127.0.0.1:{collector.server_port}", "server.api_key": "secret-key"}
    server = launch(settings, forked=True)
    server.http.headers["x-api-key"] = "secret-key"
    headers = {"x-request-id": "mine-1", "traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}
    body = {"prompt": "secret", "max_tokens": 1}
    response = server.http.post(f"{server.url}/v1/completions", json=body, headers=headers)
    assert response.headers["x-request-id"] == "mine-1"
    server.process.terminate()  # which sends the spans that wait for their batch
    assert server.wait_exit() == 0

    (logged,) = server.events("request finished")
    assert logged["request_id"] == response.json()["id"]
    assert logged["client_request_id"] == "mine-1"
    assert logged["trace_id"] == TRACE_ID

    (span,) = collector.spans
    assert span.trace_id.hex() == TRACE_ID
    assert [event.name for event in span.events] == ["submitted", "first token"]
    assert {each.key: each.value.string_value for each in span.attributes}["launcher.key"] == "server.api_key"
    assert "secret" not in str(span)


def test_watch_keeps_drawing_on_a_terminal(plain):
    our_end, terminal = pty.openpty()
    # The command should ignore the proxy that the environment names.
    environment = {**os.environ, "TERM": "xterm", "http_proxy": plain.url, "no_proxy": ""}
    arguments = [*LAUNCHER, "status", "--watch", "--url", plain.url]
    with subprocess.Popen(arguments, stdout=terminal, env=environment) as watch:
        os.close(terminal)
        try:
            drawn = b""
            while drawn.count(b"no incidents") < 2:
                drawn += os.read(our_end, 4096)
        finally:
            watch.kill()
            os.close(our_end)
    assert str(plain.shard()["pid"]).encode() in drawn
