"""A shard or the router dies or hangs while serving."""

import os
import signal

import psutil
import pytest

from tests.support.server import alive, forked_command, wait_until
from tests.support.streams import GATE, Stream, assert_answers, held_stream, release

# With these forced, no remedy can change the arithmetic between one answer and the next.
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


def wait_live_requests(server, count):
    server.wait(lambda: server.metric("launcher_requests_live") == count, f"{count} live requests")


def test_streams_survive_every_kind_of_death_and_each_is_explained_once(launch):
    server = launch({**PINNED, "supervisor.spares": 1}, fault=GATE + ON_TRIGGER)
    prompt = "The function"
    stop = Stream(server, prompt, **SAMPLED).result().text[-25:-15]
    asked = [{"protocol": "http", "stop": [stop], **SAMPLED}, {"protocol": "grpc", **SAMPLED}, {"protocol": "grpc"}]
    expected = [Stream(server, prompt, **each).result() for each in asked]
    assert expected[0].finish_reason == "stop"

    deaths = {"SIGKILL": "killed", "SIGSEGV": "segfault", "SIGBUS": "bus_error", "SIGABRT": "aborted"}
    for count, (name, cause) in enumerate(deaths.items(), 1):
        (spare,) = server.wait_spares()
        order = [(count + step) % len(asked) for step in range(len(asked))]  # each has a turn at being in mid-air
        streams = [held_stream(server, prompt, **asked[order[0]])]
        streams += [Stream(server, prompt, **asked[index]) for index in order[1:]]
        pid = server.kill_shard(signal.Signals[name])
        server.wait_restarts(count)
        release(server)
        assert [stream.result() for stream in streams] == [expected[index] for index in order]
        incident = server.incidents()[-1]
        assert incident.items() >= {"cause": cause, "signal": name, "pid": pid, "replica": 0, "rank": 0}.items()
        assert incident.items() >= {"phase": "serving", "action": "restarted", "exit_code": None}.items()
        assert ("engine/loop.py" in incident["stack"]) == (name != "SIGKILL")
        assert server.shard()["pid"] == spare
        assert server.metric("launcher_incidents_total", cause=cause) == 1

    for trigger in ("raise", "exit"):
        server.trigger(trigger)
        assert Stream(server, prompt).result() == expected[2]
    *_, raised, exited = server.incidents()
    assert raised.items() >= {"cause": "exception", "exit_code": 1}.items()
    assert raised["summary"] == "replica 0 rank 0 failed: ValueError: bad day"
    assert "in misbehave" in raised["stack"]
    assert exited.items() >= {"cause": "exited", "exit_code": 0, "log_tail": ["goodbye from a library"]}.items()
    assert [each["cause"] for each in server.events("incident")] == [*deaths.values(), "exception", "exited"]

    shown = forked_command("status", "--url", server.url).stdout
    assert "was killed by SIGABRT" in shown
    assert "goodbye from a library" in shown
    wait_until(lambda: not server.zombies())


def test_streams_move_to_another_replica_and_a_replica_that_gives_up_leaves_the_rest_serving(launch):
    server = launch({"shards.replicas": 2, "supervisor.max_restarts": 0}, fault=GATE)
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    busy = 1 if server.metric("launcher_requests_running", replica="1") else 0
    server.kill_shard(replica=busy)
    server.wait(lambda: server.status()["state"] == "degraded")
    release(server)
    assert stream.result() == expected
    assert server.get("/health").status_code == 200
    assert server.metric("launcher_migrated_requests_total") == 1

    stream = held_stream(server, "a", "http")
    server.kill_shard(replica=1 - busy)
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

    hung, stopped = server.incidents()
    assert hung["cause"] == "stalled"
    assert "in hang_holding_the_gil" in hung["stack"]
    assert "main thread sleeping" in hung["evidence"][0]
    assert "exited with code 3 and is an unreaped zombie" in hung["evidence"][1]
    assert stopped.items() >= {"cause": "stalled", "pid": pid}.items()
    assert "main thread stopped" in stopped["evidence"][0]
    assert "engine/loop.py" in stopped["stack"]
    assert not alive(pid)


def test_slow_work_and_a_paused_machine_are_no_stall(launch):
    """The load, one step and the pause each take longer than the timeouts."""
    fault = """
    @around("shard.models.mapped_files:WeightFiles.read_in")
    def slow_disk(read, *arguments):
        before = progress().fraction
        read(*arguments)
        time.sleep(min(1, 5 * (progress().fraction - before)))

    @around("shard.runner.runner:Runner.run")
    def slow_layers(run, *arguments):
        global layer_seconds
        layer_seconds = 1.2 if triggered() else 0
        return run(*arguments)

    @around("shard.runner.progress:ProgressReporter.layer_done")
    def slow_layer(report, *arguments):
        time.sleep(layer_seconds)
        report(*arguments)
    """
    server = launch({"supervisor.stall_timeout": 2, "supervisor.startup_stall_timeout": 2}, fault=fault)
    assert server.wait_event("ready")["seconds"] > 2
    server.trigger()
    assert_answers(server)

    launcher = psutil.Process(server.process.pid)
    children = launcher.children(recursive=True)
    for process in [launcher, *children]:
        process.suspend()
    with pytest.raises(psutil.TimeoutExpired):
        children[0].wait(2.5)
    for process in [launcher, *children]:  # the supervisor first, so that it looks before the others have moved
        process.resume()
    assert_answers(server)
    assert server.incidents() == []


def test_a_request_that_crashes_shards_fails_alone_and_uses_up_no_restarts(launch):
    fault = """
    @around("shard.runner.runner:Runner.run")
    def poison(run, runner, batch, *rest):
        if list(batch.tokens).count(666) >= 3:
            crash(signal.SIGSEGV)
        return run(runner, batch, *rest)
    """
    server = launch({"supervisor.max_restarts": 1, "supervisor.spares": 1}, fault=fault)
    expected = Stream(server, "a", max_tokens=400).result()
    pid = server.kill_shard(signal.SIGSTOP)  # so that all of them are on board together
    innocent = [Stream(server, "a", protocol, max_tokens=400) for protocol in ("grpc", "http")]
    wait_live_requests(server, 2)
    guilty = Stream(server, [666] * 3)
    wait_live_requests(server, 3)
    os.kill(pid, signal.SIGCONT)
    assert guilty.result().error.startswith("INTERNAL: this request crashed 4 shards")
    assert [stream.result().text for stream in innocent] == [expected.text] * 2
    assert server.incidents("cause") == [("segfault",)] * 4
    assert server.status()["remedies"] == []


def test_requests_fail_clearly_when_no_replica_returns_in_time(launch):
    fault = "if role == 'shard' and not once(): hang_holding_the_gil()"
    server = launch({"supervisor.recovery_timeout": 1}, fault=GATE + fault)
    stream = held_stream(server, "a", "http")
    server.kill_shard()
    reason = "no replica returned within supervisor.recovery_timeout (1 s): replica 0 rank 0 was killed"
    assert reason in stream.result().error
    assert server.post("/v1/completions", prompt="a").status_code == 503
    health = server.get("/health")
    assert (health.status_code, health.json()["state"]) == (503, "recovering")
    assert server.get("/livez").status_code == 200


def test_a_dead_or_hung_router_is_replaced_and_the_shard_keeps_its_weights(launch):
    server = launch({"supervisor.stall_timeout": 2}, fault=GATE)
    shard = server.shard()["pid"]
    expected = Stream(server, "a", "http").result()
    for count, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
        stream = held_stream(server, "a", "http")
        os.kill(server.status()["router_pid"], number)
        assert server.wait_event("incident", count)["process"] == "router"
        release(server)
        assert stream.result() == expected
        server.wait(lambda: server.metric("launcher_requests_running") == 0)
    assert server.incidents("cause") == [("killed",), ("stalled",)]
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
    streams = [Stream(server, [5] * length, "http") for length in range(1, 7)]
    wait_live_requests(server, 6)
    os.kill(server.status()["router_pid"], signal.SIGKILL)
    server.wait_event("incident")
    wait_live_requests(server, 6)
    os.kill(shard, signal.SIGCONT)
    assert [stream.result().usage for stream in streams] == [(length, 60) for length in range(1, 7)]
