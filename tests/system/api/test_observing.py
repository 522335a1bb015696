"""Request ids, traces and the live view."""

import json
import os
import pty
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import LAUNCHER

TRACE = "0af7651916cd43dd8448eb211c80319c"


def test_a_request_can_be_followed_from_its_client_to_the_log_and_the_collector(launch):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        server = launch({"log.otlp_endpoint": f"http://127.0.0.1:{collector.server_port}"})
        headers = {"x-request-id": "mine-1", "traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
        response = server.http.post(
            f"{server.url}/v1/completions", json={"prompt": "secret", "max_tokens": 1}, headers=headers
        )
        server.process.terminate()
        assert server.wait_exit() == 0
        collector.shutdown()
    (logged,), (span,) = server.events("request finished"), spans
    assert (logged["request_id"], logged["trace_id"]) == (response.json()["id"], TRACE)
    assert logged["client_request_id"] == response.headers["x-request-id"] == "mine-1"
    assert (span.trace_id.hex(), [event.name for event in span.events]) == (TRACE, ["submitted", "first token"])
    assert "secret" not in str(span)


def test_watch_keeps_drawing_on_a_terminal(plain):
    ours, theirs = pty.openpty()
    arguments, environment = (
        ["status", "--watch", "--url", plain.url],
        {**os.environ, "TERM": "xterm", "http_proxy": plain.url, "no_proxy": ""},
    )
    with subprocess.Popen([*LAUNCHER, *arguments], stdout=theirs, env=environment) as watch:
        os.close(theirs)
        try:
            seen = b""
            while seen.count(b"no incidents") < 2:
                seen += os.read(ours, 4096)
        finally:
            watch.kill()
            os.close(ours)
    assert json.dumps(plain.shard()["pid"]).encode() in seen
