"""Routed requests while their worker, or the router, starts, dies or hangs."""

import hashlib
import os
import signal
import sys

import httpx
import openai
import pytest

from tests.support.routed.servers import ask, chat_stream, notes, signal_worker, wait_note, worker, worker_table
from tests.support.server import free_port

SPEAKS_HTTP_1_0 = """
import http.server, os, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"some")
        if "crash" in self.path:
            os._exit(1)

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def wait_held(server):
    server.wait(lambda: server.metric("launcher_requests_live", model="speech") == 1, "the request to wait")


def test_a_request_waits_for_the_start_and_is_retried_until_its_first_byte(route, tmp_path, background):
    (tmp_path / "speech.waits").touch()
    unused_proxy = f"http://127.0.0.1:{free_port()}"
    server = route(env={"http_proxy": unused_proxy, "ALL_PROXY": unused_proxy, "no_proxy": ""})
    first = background(ask, server)
    wait_held(server)
    assert server.get("/health").status_code == 503
    (tmp_path / "speech.waits").unlink()
    assert first.result().status_code == 200
    server.wait(lambda: server.get("/health").status_code == 200)

    held = background(ask, server, "hold")
    streamed = background(lambda: list(chat_stream(server, "head first")))
    wait_note(server, "hold")
    wait_note(server, "head first")
    killed = signal_worker(server)
    wait_note(server, "hold", 2)
    server.trigger()
    assert held.result().json()["pid"] != killed
    assert streamed.result() == ["two"]
    assert server.metric("launcher_migrated_requests_total", model="speech") == 2


def test_an_answer_that_its_worker_breaks_off_never_looks_complete(route):
    server = route().wait_ready()
    stream = chat_stream(server)
    assert next(stream) == "one"
    with (
        server.http.stream("GET", f"{server.url}/v1/other?model=speech-1&do=half") as sized,
        server.http.stream("GET", f"{server.url}/v1/other?model=speech-1&do=stream") as events,
    ):
        signal_worker(server)
        for response in (sized, events):
            with pytest.raises(httpx.RemoteProtocolError):
                response.read()
    with pytest.raises(openai.APIError, match="cannot be resumed"):
        next(stream)
    assert server.metric("launcher_requests_total", model="speech", outcome="failed") == 3
    assert server.wait_event("request failed", 3)["worker"] == "speech"
    assert ask(server).status_code == 200
    assert sorted(notes(server)) == ["echo", "half", "stream", "stream"]
    assert "ASGI" not in server.log_path.read_text()


def test_a_crash_is_told_from_the_end_of_an_answer_that_has_no_length(route):
    port = free_port()
    server = route(worker_table(port=port, command=[sys.executable, "-c", SPEAKS_HTTP_1_0, str(port)], ready_url=None))
    assert ask(server).content == b"some"  # with no ready_url, it waits through refused connections
    with pytest.raises(httpx.RemoteProtocolError):
        ask(server, "crash")


@pytest.mark.long
def test_a_worker_that_hangs_is_killed_and_its_request_retried(route):
    server = route(settings={"supervisor.stall_timeout": 2}).wait_ready()
    stopped = signal_worker(server, signal.SIGSTOP)
    assert ask(server).json()["pid"] != stopped
    assert worker(server)["restarts"] == 1


@pytest.mark.long
def test_a_request_that_kills_its_worker_fails_alone(route, background):
    server = route().wait_ready()
    innocent = background(ask, server, "hold")
    wait_note(server, "hold")
    poisonous = background(ask, server, "crash")
    wait_note(server, "crash", 2)
    server.wait(lambda: len(server.incidents()) >= 2)
    server.trigger()
    assert (poisonous.result().status_code, poisonous.result().headers["x-should-retry"]) == (500, "false")
    assert innocent.result().status_code == 200
    assert notes(server).count("crash") == 3
    assert ask(server).status_code == 200


@pytest.mark.long
def test_an_answer_gives_a_worker_its_restarts_back(route):
    server = route(settings={"supervisor.max_restarts": 1}).wait_ready()
    for restarts in range(3):
        assert (ask(server).status_code, worker(server)["restarts"]) == (200, restarts)
        signal_worker(server)


@pytest.mark.long
@pytest.mark.parametrize("keys", [{}, {"ready_url": None}], ids=["not ready", "refusing"])
def test_the_wait_ends_at_the_recovery_timeout(route, tmp_path, keys):
    (tmp_path / "speech.waits").touch()
    response = ask(route(worker_table(**keys), settings={"supervisor.recovery_timeout": 1}))
    assert response.status_code == 503 and "'speech'" in response.text


@pytest.mark.long
def test_a_worker_that_cannot_start_harms_no_other(route):
    broken = worker_table("broken", command=["false"])
    server = route(worker_table(), broken, settings={"supervisor.max_restarts": 1})
    refused = ask(server, model="broken-1")
    assert refused.status_code == 503 and "'broken'" in refused.text
    assert ask(server).status_code == 200
    server.wait(lambda: server.get("/health").status_code == 200)


def test_the_next_router_retries_what_has_no_answer_and_cuts_what_has(route, background):
    server = route().wait_ready()
    upload = os.urandom(12 << 20)
    with httpx.Client(timeout=120, trust_env=False) as uploader, httpx.Client(trust_env=False) as idle:
        url = f"{server.url}/v1/other?model=speech-1"
        server.trigger()
        for client in (uploader, idle):  # an answer in parts that is complete leaves no mark on its connection
            address = client.get(f"{url}&do=stream").extensions["network_stream"].get_extra_info("client_addr")
        (server.folder / "go").unlink()
        held = background(uploader.post, f"{url}&do=hold", content=upload, headers={"expect": "100-continue"})
        wait_note(server, "hold")
        stream = chat_stream(server)
        assert next(stream) == "one"

        os.kill(server.status()["router_pid"], signal.SIGKILL)
        wait_note(server, "hold", 2)
        server.trigger()
        assert held.result().json()["digest"] == hashlib.sha256(upload).hexdigest()
        with pytest.raises((openai.APIConnectionError, httpx.RemoteProtocolError)):
            next(stream)
        assert idle.get(url).extensions["network_stream"].get_extra_info("client_addr") == address
        assert uploader.get(url).status_code == 200
    assert notes(server).count("stream") == 3
    assert server.metric("launcher_lost_requests_total") == 1
    assert worker(server)["restarts"] == 0
