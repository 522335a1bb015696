"""Routed workers that load on demand, and that a reload or a shutdown ends. None of that may fail a request."""

import signal

import openai
import pytest

from tests.support.routed.servers import ask, chat_stream, signal_worker, wait_note, worker, worker_table
from tests.support.server import alive


def test_a_worker_loads_on_demand_and_unloads_when_idle(route):
    server = route(worker_table(load="demand", idle_timeout=1)).wait_ready()
    assert not worker(server).get("pid")
    assert [each["id"] for each in server.get("/v1/models").json()["data"]] == ["speech-1"]
    first = ask(server).json()["pid"]
    server.wait(lambda: not alive(first), "the worker to unload")
    assert server.get("/health").status_code == 200
    assert ask(server).json()["pid"] != first
    server.assert_untroubled()


@pytest.mark.long
def test_a_live_request_keeps_its_worker_while_another_comes_and_goes(route):
    tables = [worker_table(name, load="demand", idle_timeout=1) for name in ("speech", "images")]
    server = route(*tables).wait_ready()
    stream = chat_stream(server)
    assert next(stream) == "one"
    for _ in range(2):
        other = ask(server, model="images-1").json()["pid"]
        server.wait(lambda pid=other: not alive(pid), "the other worker to unload")
    server.trigger()
    assert list(stream) == ["two"]
    server.assert_untroubled()


def test_a_reload_that_changes_the_worker_fails_no_request(route, tmp_path, background):
    server = route().wait_ready()
    stream = chat_stream(server)
    assert next(stream) == "one"
    (tmp_path / "config.toml").write_text(worker_table(prefix="/new"))
    server.process.send_signal(signal.SIGHUP)
    server.wait(lambda: worker(server)["state"] == "draining", "the worker to drain")
    later = background(ask, server)
    server.wait(lambda: server.metric("launcher_requests_held", model="speech") == 1, "a new request to wait")
    server.trigger()
    assert list(stream) == ["two"]
    assert later.result().json()["target"].startswith("/new/v1/")
    server.assert_untroubled()


@pytest.mark.long
def test_a_reload_adds_the_first_routed_worker_and_removes_it(route, tiny, tmp_path):
    config = tmp_path / "config.toml"
    server = route("", model=tiny, unforked=["router"]).wait_ready()
    assert ask(server).status_code == 404
    config.write_text(worker_table())
    server.process.send_signal(signal.SIGHUP)
    server.wait(lambda: ask(server).status_code == 200, "the worker")
    pid = worker(server)["pid"]
    stream = chat_stream(server)
    assert next(stream) == "one"
    config.write_text("")
    server.process.send_signal(signal.SIGHUP)
    server.wait(lambda: worker(server)["state"] == "draining", "the worker to drain")
    server.trigger()
    assert list(stream) == ["two"]
    server.wait(lambda: not alive(pid) and ask(server).status_code == 404, "the worker to go")
    server.assert_untroubled()


def test_a_shutdown_lets_live_requests_finish(route):
    server = route().wait_ready()
    stream = chat_stream(server)
    assert next(stream) == "one"
    server.process.send_signal(signal.SIGTERM)
    server.wait(lambda: ask(server).status_code == 503, "new requests to be refused")
    server.trigger()
    assert list(stream) == ["two"]
    assert server.wait_exit() == 0


@pytest.mark.long
def test_a_worker_that_dies_during_a_shutdown_returns_for_its_request(route, background):
    server = route().wait_ready()
    held = background(ask, server, "hold")
    wait_note(server, "hold")
    server.process.send_signal(signal.SIGTERM)
    server.wait(lambda: ask(server).status_code == 503, "new requests to be refused")
    signal_worker(server)
    server.trigger()
    assert held.result().status_code == 200
    assert server.wait_exit() == 0


@pytest.mark.long
def test_a_request_that_outlasts_the_drain_is_told_so(route):
    server = route(settings={"supervisor.drain_timeout": 1}).wait_ready()
    stream = chat_stream(server)
    assert next(stream) == "one"
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="drain_timeout"):
        next(stream)
    server.wait_exit()
