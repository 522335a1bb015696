"""A shard or the router dies or hangs while serving."""

import os
import signal

import psutil
import pytest

from launcher import ClientError
from tests.support.server import alive, command, wait_until
from tests.support.streams import GATE, Stream, held_stream, release

# So that the order in which things can go wrong has no remedy to change the arithmetic.
PINNED = {"shards.attention": "cpu", "shards.cpu_isa": "baseline"}
SAMPLED = {"temperature": 1.1, "seed": 7, "repetition_penalty": 1.3, "presence_penalty": 0.5, "top_p": 0.9}
ON_TRIGGER = """
@around("shard.engine.loop:EngineLoop._handle_command")
def misbehave(obey, *arguments):
    if triggered("raise"):
        raise ValueError("bad day")
    if triggered("exit"):
        print("goodbye from a library")
        os._exit(0)
    if triggered("hang"):
        child = os.fork() or os._exit(3)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        hang_holding_the_gil()
    obey(*arguments)
"""
POISON = """
@around("shard.runner.runner:Runner.run")
def poison(run, runner, batch):
    if list(batch.tokens).count(666) >= 3:
        crash(signal.SIGSEGV)
    return run(runner, batch)
"""


def test_streams_survive_every_kind_of_death_and_each_is_explained_once(launch):
    server = launch({**PINNED, "supervisor.spares": 1}, fault=GATE + ON_TRIGGER)
    stop = Stream(server, "The function", **SAMPLED).result().text[-25:-15]
    asked = [{"protocol": "http", "stop": [stop], **SAMPLED}, {"protocol": "grpc", **SAMPLED}, {"protocol": "grpc"}]
    expected = [Stream(server, "The function", **each).result() for each in asked]
    assert expected[0].finish_reason == "stop"
    deaths = {"SIGKILL": "killed", "SIGSEGV": "segfault", "SIGBUS": "bus_error", "SIGABRT": "aborted"}
    for count, (name, cause) in enumerate(deaths.items(), 1):
        (spare,) = server.wait_spares()
        streams = [held_stream(server, "The function", **asked[count % 3])]
        streams += [Stream(server, "The function", **asked[(count + step) % 3]) for step in (1, 2)]
        pid = server.kill_shard(signal.Signals[name])
        server.wait_restarts(count)
        release(server)
        assert [stream.result() for stream in streams] == [expected[(count + step) % 3] for step in range(3)]
        incident = server.status()["incidents"][-1]
        assert incident.items() >= {"cause": cause, "signal": name, "pid": pid, "replica": 0, "rank": 0}.items()
        assert (incident["phase"], incident["action"], incident["exit_code"]) == ("serving", "restarted", None)
        assert ("service.py" in incident["stack"]) == (name != "SIGKILL")
        assert server.shard()["pid"] == spare
        assert server.metric("launcher_incidents_total", cause=cause) == 1

    for trigger in ("raise", "exit"):
        server.trigger(trigger)
        assert Stream(server, "The function").result() == expected[2]
    *_, raised, exited = server.status()["incidents"]
    assert (raised["cause"], raised["exit_code"], raised["summary"]) == (
        "exception",
        1,
        "replica 0 rank 0 failed: ValueError: bad day",
    )
    assert "in misbehave" in raised["stack"]
    assert (exited["cause"], exited["exit_code"], exited["log_tail"]) == ("exited", 0, ["goodbye from a library"])
    assert [each["cause"] for each in server.events("incident")] == [*deaths.values(), "exception", "exited"]
    shown = command("status", "--url", server.url).stdout
    assert "was killed by SIGABRT" in shown
    assert "goodbye from a library" in shown
    wait_until(lambda: not server.zombies())


def test_streams_move_to_another_replica_and_a_replica_that_gives_up_leaves_the_rest_serving(launch):
    server = launch({"shards.replicas": 2, "supervisor.max_restarts": 0}, fault=GATE)
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    server.kill_shard(replica=int(server.metric("launcher_requests_running", replica="1")))
    server.wait(lambda: server.status()["state"] == "degraded")
    release(server)
    assert stream.result() == expected
    assert (server.get("/health").status_code, server.metric("launcher_migrated_requests_total")) == (200, 1)

    stream = held_stream(server, "a", "http")
    server.kill_shard(replica=[each["state"] for each in server.status()["replicas"]].index("ready"))
    assert "the server failed: replica" in stream.result().error
    assert server.wait_exit() == 75
    assert "was killed by SIGKILL; gave up" in server.events()[-1]["event"]


def test_a_hung_or_stopped_shard_is_diagnosed_and_replaced_even_when_idle(launch):
    server = launch({"supervisor.stall_timeout": 2}, fault=ON_TRIGGER)
    expected = Stream(server, "a").result()
    server.trigger("hang")
    assert Stream(server, "a").result() == expected
    pid = server.kill_shard(signal.SIGSTOP)
    server.wait_restarts(2)
    hung, stopped = server.status()["incidents"]
    assert (hung["cause"], stopped["cause"], stopped["pid"]) == ("stalled", "stalled", pid)
    assert "in hang_holding_the_gil" in hung["stack"]
    assert "main thread sleeping" in hung["evidence"][0]
    assert "exited with code 3 and is an unreaped zombie" in hung["evidence"][1]
    assert "main thread stopped" in stopped["evidence"][0]
    assert "service.py" in stopped["stack"]
    assert not alive(pid)


def test_slow_work_and_a_paused_machine_are_no_stall(launch):
    fault = """
    @around("shard.models.mapped_files:WeightFiles.read_in")
    def slow_disk(read, *arguments):
        time.sleep(0.25)
        read(*arguments)

    @around("shard.runner.runner:Runner.run")
    def slow_layers(run, runner, batch):
        if triggered():
            runner.pacer.layer_done = lambda: (time.sleep(1.3), progress().advance())
        result = run(runner, batch)
        vars(runner.pacer).pop("layer_done", None)
        return result
    """
    server = launch({"supervisor.stall_timeout": 2, "supervisor.startup_stall_timeout": 4}, fault=fault)
    server.trigger()
    assert Stream(server, "a").result().usage == (1, 60)
    everything = server.processes()
    for process in everything:
        process.suspend()
    with pytest.raises(psutil.TimeoutExpired):  # the pause is the fault: longer than the stall timeout
        everything[0].wait(3)
    for process in everything:  # the supervisor first, so that it looks before the others have moved
        process.resume()
    assert Stream(server, "a").result().usage == (1, 60)
    assert server.status()["incidents"] == []


def test_a_request_that_crashes_shards_fails_alone_and_uses_up_no_restarts(launch):
    server = launch({"supervisor.max_restarts": 1, "supervisor.spares": 1}, fault=POISON)
    expected = Stream(server, "a", max_tokens=400).result()
    pid = server.kill_shard(signal.SIGSTOP)  # so that all of them are on board together
    innocent = [Stream(server, "a", protocol, max_tokens=400) for protocol in ("grpc", "http")]
    server.wait(lambda: server.metric("launcher_requests_live") == 2)
    guilty = Stream(server, [666] * 3)
    server.wait(lambda: server.metric("launcher_requests_live") == 3)
    os.kill(pid, signal.SIGCONT)
    assert guilty.result().error.startswith("INTERNAL: this request crashed 4 shards")
    assert [stream.result().text for stream in innocent] == [expected.text] * 2
    assert [each["cause"] for each in server.status()["incidents"]] == ["segfault"] * 4
    assert server.status()["remedies"] == []


def test_an_outside_kill_convicts_nobody(launch):
    server = launch(
        {"supervisor.spares": 1}, fault=POISON.replace("crash(signal.SIGSEGV)", "any(map(once, 'abcde')) and crash(9)")
    )
    assert Stream(server, [666] * 3).result().usage == (3, 60)
    assert server.status()["replicas"][0]["restarts"] == 5


def test_requests_fail_clearly_when_no_replica_returns_in_time(launch):
    fault = GATE + "if role == 'shard' and not once(): on_import('torch')(hang_holding_the_gil)"
    server = launch({"supervisor.recovery_timeout": 1}, fault=fault)
    stream = held_stream(server, "a", "http")
    server.kill_shard()
    assert (
        "no replica returned within supervisor.recovery_timeout (1 s): replica 0 rank 0 was killed"
        in stream.result().error
    )
    assert server.post("/v1/completions", prompt="a").status_code == 503
    health = server.get("/health")
    assert (health.status_code, health.json()["state"], server.get("/livez").status_code) == (503, "recovering", 200)


def test_a_dead_or_hung_router_is_replaced_and_the_shard_keeps_its_weights(launch):
    server = launch({"supervisor.stall_timeout": 2}, fault=GATE)
    shard, expected = server.shard()["pid"], Stream(server, "a", "http").result()
    for count, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
        stream = held_stream(server, "a", "http", max_tokens=4000)
        os.kill(server.status()["router_pid"], number)
        assert stream.result().error
        assert server.wait_event("incident", count)["process"] == "router"
        release(server)
        server.wait_healthy()
        assert Stream(server, "a", "http").result() == expected
        assert server.metric("launcher_requests_running") == 0
    assert [each["cause"] for each in server.status()["incidents"]] == ["killed", "stalled"]
    assert server.shard()["pid"] == shard
    assert server.client.generate("a", max_tokens=1).completion_tokens == 1


def test_lost_and_repeated_tokens_on_the_link_never_reach_the_client(launch):
    fault = """
    @around("shard.engine.engine:Engine.step")
    def unreliable(step, engine):
        output = step(engine)
        if output.tokens and output.tokens[0].position >= 20 and triggered("lose"):
            del output.tokens[:]
        elif output.tokens and triggered("repeat"):
            output.tokens.append(output.tokens[0])
        return output
    """
    server = launch(fault=fault)
    expected = Stream(server, "a", **SAMPLED).result()
    server.trigger("lose")
    server.trigger("repeat")
    assert Stream(server, "a", **SAMPLED).result() == expected
    assert server.wait_event("request finished", 2)["attempts"] == 2


def test_a_dead_routers_last_words_do_not_displace_its_successor(launch):
    server = launch()
    shard = server.kill_shard(signal.SIGSTOP)
    doomed = [Stream(server, "a", "http") for _ in range(6)]
    server.wait(lambda: server.metric("launcher_requests_live") == 6)
    os.kill(server.status()["router_pid"], signal.SIGKILL)
    assert all(stream.result().error for stream in doomed)
    stream = Stream(server, "a", "http")
    server.wait(lambda: server.metric("launcher_requests_live") == 1)
    os.kill(shard, signal.SIGCONT)
    assert stream.result().usage == (1, 60)


def test_a_request_that_hangs_shards_is_convicted_although_its_client_gives_up_each_time(launch):
    fault = POISON.replace("crash(signal.SIGSEGV)", "hang_holding_the_gil()")
    server = launch({"supervisor.stall_timeout": 2, "supervisor.max_restarts": 1, "supervisor.spares": 1}, fault=fault)
    for count in range(1, 4):
        with pytest.raises(ClientError, match="Deadline"):
            server.client.generate([666] * 3, timeout=0.5)
        server.wait_restarts(count)
    with pytest.raises(ClientError, match="crashed 4 shards"):
        server.client.generate([666] * 3)
    assert Stream(server, "a").result().usage == (1, 60)
