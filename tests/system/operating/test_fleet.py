"""The fleet commands against real servers."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy
import pytest
from typer.testing import CliRunner

from launcher.cli import app
from tests.support import checkpoints
from tests.support.pooling import tiny as pooling
from tests.support.server import LAUNCHER, Server, alive, free_port
from tests.support.streams import GATE, Stream, held_stream, release

SAMPLED = {"temperature": 1, "seed": 7}
TWO = {"shards.replicas": 2}
# The router dies once the supervisor has the command, and before the client has its answer.
DIE_BEFORE_ANSWERING = """
@around("launcher.router.api.operator.commands:_find")
def find(find, *arguments):
    command = find(*arguments)
    if command and (folder / "go").exists():
        (folder / "go").unlink()
        crash(signal.SIGKILL)
    return command
"""


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    """Each test leaves both of its replicas ready."""
    folder = tmp_path_factory.mktemp("pair")
    config = folder / "config.toml"
    config.touch()
    with Server(tiny, folder, TWO, arguments=[config], fault=GATE + DIE_BEFORE_ANSWERING, forked=True) as server:
        server.config = config
        yield server.wait_ready()


def cli(server, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--url", server.url])


def succeed(server, *arguments):
    result = cli(server, *arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def states(server):
    return [replica["state"] for replica in server.status()["replicas"]]


def outcome(server, command):
    def ended():
        latest = server.get(f"/admin/commands/{command['id']}").json()
        return latest["state"] != "running" and latest["state"]

    return server.wait(ended)


def busy_replica(server):
    return server.wait(lambda: [n for n in (0, 1) if server.metric("launcher_requests_running", replica=str(n))])[0]


@contextmanager
def under_load(*senders):
    """Each function is called over and over, and must always give what it gave undisturbed."""
    stop = threading.Event()

    def keep_sending(send, expected):
        while True:
            assert send() == expected
            if stop.is_set():
                return

    expected = [send() for send in senders]
    with ThreadPoolExecutor(len(senders)) as pool:
        clients = list(map(pool.submit, [keep_sending] * len(senders), senders, expected))
        try:
            yield
        finally:
            stop.set()
    for client in clients:
        client.result()


def streams(server):
    def send(protocol):
        answer = Stream(server, "Once", protocol, **SAMPLED).result()
        assert not answer.error
        return answer

    return [lambda: send("http"), lambda: send("grpc")]


def test_no_command_changes_a_stream_or_causes_an_incident(pair):
    incidents = pair.incidents()
    with under_load(*streams(pair)):
        pid = pair.shard(1)["pid"]
        assert succeed(pair, "drain", 1).endswith("replica 1 is drained\n")
        assert not alive(pid)
        succeed(pair, "restart", 0)  # the only one that serves
        assert succeed(pair, "reload").endswith("reload done\n")
        assert states(pair) == ["ready", "drained"]
        health = pair.get("/health")
        assert (health.status_code, health.json()) == (200, {"state": "ready", "detail": ""})
        assert pair.metric("launcher_replica_state", replica="1", state="drained") == 1
        assert pair.get("/metrics").text.count("launcher_replica_ready{") == 1  # a 0 would raise the alert
        succeed(pair, "resume", 1)
    assert (states(pair), pair.incidents()) == (["ready", "ready"], incidents)


def test_a_drain_lets_a_stream_finish_and_goes_on_when_the_command_line_stops_waiting(pair):
    expected = Stream(pair, "Once", "http", **SAMPLED).result()
    pair.wait(lambda: not pair.metric("launcher_requests_running"))
    stream = held_stream(pair, "Once", "http", **SAMPLED)
    replica = busy_replica(pair)
    moved = pair.metric("launcher_migrated_requests_total")
    result = cli(pair, "drain", replica, "--timeout", 0.2)
    assert (result.exit_code, states(pair)[replica]) == (os.EX_TEMPFAIL, "draining")
    assert "waiting for its requests" in result.stdout

    refused = cli(pair, "drain", 1 - replica)
    assert (refused.exit_code, "would fail requests" in refused.stderr) == (1, True)
    release(pair)
    assert stream.result() == expected
    pair.wait(lambda: states(pair)[replica] == "drained")
    assert pair.metric("launcher_migrated_requests_total") == moved
    assert pair.post(f"/admin/replicas/{replica}/restart").status_code == 409
    succeed(pair, "resume", replica)


def test_a_request_that_the_next_router_replays_runs_its_command_once(pair):
    before = pair.status()
    pair.trigger()
    response = pair.post("/admin/replicas/0/restart")
    assert (response.status_code, outcome(pair, response.json())) == (202, "done")
    after = pair.status()
    assert after["router_pid"] != before["router_pid"]
    assert after["commands"] == [*before["commands"], {**response.json(), "state": "done", "detail": ""}]


def test_a_reload_that_fails_says_why(pair):
    pair.config.write_text("[server]\nmax_quue = 5\n")
    result = cli(pair, "reload")
    pair.config.write_text("")
    assert result.exit_code == 1
    assert result.stderr.startswith("error: reload failed: ")
    assert "max_quue" in result.stderr


@pytest.mark.parametrize("name", ["2", "-1", "one", "99999999999999999999"])
def test_an_unknown_replica_is_not_found(pair, name):
    response = pair.post(f"/admin/replicas/{name}/drain")
    assert response.status_code == 404
    assert response.json()["error"]["message"] == f"there is no replica '{name}'; the replicas are 0, 1"


def test_an_unknown_command_is_not_found_and_a_get_runs_none(pair):
    assert [pair.get(path).status_code for path in ("/admin/commands/0", "/admin/reload")] == [404, 405]


def test_without_a_server_the_command_line_says_so():
    result = CliRunner().invoke(app, ["reload", "--url", f"127.0.0.1:{free_port()}"])
    assert (result.exit_code, "127.0.0.1:" in result.stderr) == (os.EX_TEMPFAIL, True)


@pytest.mark.long
def test_a_stream_that_outlasts_the_drain_timeout_moves_unchanged_from_a_replica_of_two_ranks(launch):
    server = launch(TWO | {"shards.tensor_parallel": 2, "supervisor.drain_timeout": 0.5}, fault=GATE, forked=True)
    expected = Stream(server, "Once", **SAMPLED).result()
    server.wait(lambda: not server.metric("launcher_requests_running"))
    stream = held_stream(server, "Once", **SAMPLED)
    replica = busy_replica(server)
    pids = [server.shard(replica, rank)["pid"] for rank in (0, 1)]
    succeed(server, "drain", replica)
    assert not any(map(alive, pids))
    release(server)
    assert (stream.result(), server.metric("launcher_migrated_requests_total")) == (expected, 1)
    succeed(server, "resume", replica)
    server.assert_untroubled()


@pytest.mark.long
def test_embeddings_go_on_through_every_command(launch, tmp_path):
    server = launch(TWO | {"model.dtype": "float32"}, model=pooling.embedder(tmp_path / "embedder"), forked=True)

    def embed():
        response = server.post("/v1/embeddings", input=[f"Text {index}" for index in range(100)])
        return [entry["embedding"] for entry in response.raise_for_status().json()["data"]]

    expected = embed()
    with under_load(*[lambda: numpy.allclose(embed(), expected, atol=1e-4) or pytest.fail("other vectors")] * 2):
        for command in [("drain", 0), ("restart", 1), ("resume", 0), ("restart", 0)]:
            succeed(server, *command)
    server.assert_untroubled()


@pytest.mark.long
def test_when_only_a_drained_replica_is_left_a_resume_saves_the_streams(launch):
    server = launch(TWO | {"supervisor.max_restarts": 0}, fault=GATE, forked=True)
    expected = Stream(server, "Once", **SAMPLED).result()
    succeed(server, "drain", 1)
    stream = held_stream(server, "Once", **SAMPLED)
    server.kill_shard()
    server.wait(lambda: states(server) == ["failed", "drained"])
    release(server)
    refusal = server.post("/v1/completions", prompt="a")
    assert (refusal.status_code, server.get("/health").status_code) == (503, 503)
    assert "launcher resume 1" in refusal.json()["error"]["message"]
    succeed(server, "resume", 1)
    assert stream.result() == expected


@pytest.mark.long
def test_a_restart_of_the_only_replica_that_finds_other_weights_fails_no_request(launch, tiny, tmp_path):
    model = checkpoints.copy(tiny, tmp_path / "model")
    server = launch(model=model, fault=GATE, forked=True)
    expected = Stream(server, "Once", **SAMPLED).result()
    begun = held_stream(server, "Once", **SAMPLED)
    weights = model / "model.safetensors"
    other = weights.with_suffix(".new")
    other.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    other.replace(weights)

    command = server.post("/admin/replicas/0/restart").json()
    waiting = [Stream(server, "Once", protocol) for protocol in ("http", "grpc")]
    server.wait(lambda: server.metric("launcher_requests_held") == 2)
    release(server)
    assert (begun.result(), outcome(server, command)) == (expected, "done")
    assert [stream.result().error for stream in waiting] == [None, None]
    assert server.incidents("cause") == [("weights_changed",)]


def test_a_key_that_its_reload_revokes_learns_that_outcome_and_nothing_else(pair):
    def table(secret):
        return f'[[key]]\nname = "ops"\nkey = "{secret}"\nadmin = true\n'

    def status_of(path, secret):
        return pair.get(path, headers={"authorization": f"Bearer {secret}"}).status_code

    old, new = "the-old-secret-0123456789", "the-new-secret-0123456789"
    pair.config.write_text(table(old))
    succeed(pair, "reload")
    pair.config.write_text(table(new))
    succeed(pair, "reload", "--api-key", old)
    keyless, own = pair.events("command done")[-2:]
    assert (keyless.get("key"), own["key"]) == (None, "ops")
    paths = [f"/admin/commands/{own['command']}", f"/admin/commands/{keyless['command']}", "/status"]
    assert [status_of(path, old) for path in paths] == [200, 401, 401]
    assert (status_of(paths[0], "another"), pair.get(paths[0]).status_code) == (401, 401)
    assert cli(pair, "reload", "--api-key", old).exit_code == os.EX_NOPERM

    pair.config.write_text("")
    succeed(pair, "reload", "--api-key", new)
    assert pair.get(paths[1], headers={"x-forwarded-for": "192.0.2.1"}).status_code == 403
    assert "secret-0123" not in pair.log_path.read_text()


@contextmanager
def waiting_reload(server):
    """The real command, once its reload waits for nothing but a held stream."""
    command = [*LAUNCHER, "reload", "--url", server.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert any("in force" in line for line in process.stdout), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.mark.long
def test_the_command_line_outlives_a_router_but_does_not_guess_when_the_server_is_gone(launch):
    server = launch(fault=GATE, forked=True)
    stream = held_stream(server, "Once", "http")
    with waiting_reload(server) as process:
        os.kill(server.status()["router_pid"], signal.SIGKILL)
        release(server)
        assert (process.wait(), process.stdout.read()) == (0, "reload done\n")
    assert not stream.result().error

    held_stream(server, "Once", "http")
    with waiting_reload(server) as process:
        server.process.kill()
        assert process.wait() == os.EX_TEMPFAIL
        assert "outcome is unknown" in process.stderr.read()
