"""SIGHUP, under load."""

import itertools
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support import checkpoints
from tests.support.server import alive
from tests.support.streams import GATE, Stream, held_stream, release

NO_ROOM = """
around("launcher.preflight.plan.reload_room:crowded")(lambda *_: ["cpu"])
"""
CRASH_WHEN_TOLD = """
@around("shard.startup:start")
def start(start, assignment, *rest):
    if assignment.plan.generation == 2:
        crash(signal.SIGSEGV)
    return start(assignment, *rest)
"""


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("other"), "llama", num_hidden_layers=1)


@pytest.fixture
def serve(launch, tiny, tmp_path):
    def start(settings=None, fault=""):
        file = tmp_path / "config.toml"
        file.write_text(f'[model]\nid = "{tiny}"')
        server = launch(settings, model=None, arguments=[file], fault=GATE + fault)
        server.config = file
        return server

    return start


def reload(server, text):
    server.config.write_text(text)
    server.process.send_signal(signal.SIGHUP)


def ask(server):
    """The first tokens of an answer as a tuple, or its error as a string."""
    answer = Stream(server, "a", max_tokens=4).result()
    return answer.error or tuple(answer.tokens)


@contextmanager
def under_load(server):
    """Yields a list, which ends up with the distinct answers that one client got, in order."""
    answers = []
    done = threading.Event()

    def keep_asking():
        while not done.wait(0.005):
            answers.append(ask(server))
        answers.append(ask(server))

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            server.wait(lambda: answers)
            yield answers
        finally:
            done.set()
        asking.result()
    answers[:] = [answer for answer, _ in itertools.groupby(answers)]


def test_new_replicas_start_first_and_a_stream_keeps_its_model_even_through_a_crash(serve, other):
    server = serve()
    before = Stream(server, "a").result()
    old_pid = server.shard()["pid"]
    stream = held_stream(server, "a").wait_tokens(5)
    reload(server, f'[model]\nid = "{other}"')
    server.wait(lambda: server.status()["generation"] == 2)
    assert alive(old_pid)
    assert ask(server) != tuple(before.tokens[:4])
    assert server.get("/v1/models").json()["data"][0]["id"] == str(other)
    (old,) = server.status()["reload"]["replicas"]
    assert old["shards"][0]["pid"] == old_pid
    os.kill(old_pid, signal.SIGKILL)
    release(server)
    assert stream.result() == before
    server.wait_event("reloaded")
    server.wait(lambda: len(server.processes()) == 7, "only the launcher, three children and their keepers")
    server.wait(lambda: server.metric("launcher_reloads_total", outcome="done") == 1)


@pytest.mark.parametrize(
    ("fault", "replicas"), [("", 1), (NO_ROOM, 1), (NO_ROOM, 2)], ids=["room", "no room", "no room for two"]
)
def test_no_request_fails(serve, other, fault, replicas):
    server = serve({"shards.replicas": replicas}, fault)
    with under_load(server) as answers:
        reload(server, f'[model]\nid = "{other}"')
        server.wait_event("reloaded")
        server.wait_healthy()
    assert [type(answer) for answer in answers] == [tuple, tuple]
    server.assert_untroubled()


def test_without_room_the_old_replica_finishes_its_streams_first(serve, other):
    server = serve(fault=NO_ROOM)
    before = Stream(server, "a").result()
    old_pid = server.shard()["pid"]
    stream = held_stream(server, "a").wait_tokens(5)
    reload(server, f'[model]\nid = "{other}"')
    server.wait(lambda: "new requests wait" in (server.status()["reload"] or {}).get("detail", ""))
    waiting = Stream(server, "a")
    server.wait(lambda: server.metric("launcher_requests_held") == 1)
    assert alive(old_pid)
    release(server)
    assert stream.result() == before
    assert waiting.result().finish_reason == "length"
    assert waiting.answer.tokens != before.tokens


def test_a_bad_config_changes_nothing(serve, tiny, tmp_path):
    server = serve()
    pid = server.shard()["pid"]
    cases = {
        "[model": "config.toml",
        f'[model]\nid = "{tmp_path}"': "config.json",
        f'[model]\nid = "{tiny}"\n[server]\nhost = "127.0.0.2"': "only a restart can change server.host",
    }
    with under_load(server) as answers:
        for count, (text, reason) in enumerate(cases.items(), 1):
            reload(server, text)
            assert reason in server.wait_event("reload failed; the old config stays", count)["reason"]
    assert [type(answer) for answer in answers] == [tuple]
    assert server.shard()["pid"] == pid
    assert server.status()["reload"]["state"] == "failed"


@pytest.mark.parametrize("fault", ["", NO_ROOM], ids=["room", "no room"])
def test_a_failed_start_restores_the_old_model(serve, other, fault):
    server = serve({"supervisor.max_restarts": 0, "shards.attention": "cpu"}, fault + CRASH_WHEN_TOLD)
    with under_load(server) as answers:
        reload(server, f'[model]\nid = "{other}"')
        assert "SIGSEGV" in server.wait_event("reload failed; the old config stays")["reason"]
        server.wait_healthy()
    assert [type(answer) for answer in answers] == [tuple]
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reloaded")
    assert ask(server) != answers[0]


def test_a_stop_during_a_reload_drains_as_usual(serve, other):
    server = serve(fault=NO_ROOM)
    stream = held_stream(server, "a").wait_tokens(5)
    reload(server, f'[model]\nid = "{other}"')
    server.wait(lambda: (server.status()["reload"] or {}).get("state") == "starting")
    server.process.terminate()
    server.wait(lambda: server.status()["state"] == "draining")
    release(server)
    assert stream.result().finish_reason == "length"
    assert server.wait_exit() == 0


def test_a_client_that_stops_reading_holds_up_no_reload(serve, other):
    server = serve(fault=NO_ROOM)
    body = json.dumps({"prompt": "a", "stream": True, "n": 8, "max_tokens": 400, "logprobs": 20, "ignore_eos": True})
    with socket.socket() as deaf:
        # With these, the kernel's buffers at both ends stay small, and the answer fills them many times over.
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        deaf.connect(("127.0.0.1", server.status()["http_port"]))
        deaf.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        server.wait(lambda: server.metric("launcher_generated_tokens_total"))
        reload(server, f'[model]\nid = "{other}"')
        server.wait_event("reloaded")
        assert server.metric("launcher_requests_live") == 8


def test_a_change_for_the_router_alone_keeps_the_shard_and_its_streams(serve, tiny):
    server = serve()
    expected = Stream(server, "a").result()
    pid = server.shard()["pid"]
    for generation, name in enumerate(("second", "third", "fourth"), 2):
        stream = held_stream(server, "a")
        reload(server, f'[model]\nid = "{tiny}"\nserved_name = "{name}"')
        server.wait(lambda generation=generation: server.status()["generation"] == generation)
        release(server)
        assert (stream.result(), Stream(server, "a", model=name).result()) == (expected, expected)
        server.wait_event("reloaded", generation - 1)
    assert server.client.generate("a", regex="yes").text == "yes"
    assert (server.shard()["pid"], server.metric("launcher_migrated_requests_total")) == (pid, 0)
    server.assert_untroubled()


def test_a_tokenizer_that_the_router_cannot_load_fails_only_the_reload(serve, other):
    fault = """
@around("launcher.router.requests.served_model:ServedModel.__init__")
def load(load, model, plan):
    return 1 / 0 if plan.generation == 2 else load(model, plan)
"""
    server = serve(fault=fault)
    before = ask(server)
    reload(server, f'[model]\nid = "{other}"')
    assert "the router cannot load the tokenizer" in server.wait_event("reload failed; the old config stays")["reason"]
    assert (ask(server), server.incidents()) == (before, [])
