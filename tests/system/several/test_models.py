"""Several models behind one port, with real processes."""

import os
import signal

import openai
import psutil
import pytest

from launcher import ClientError
from tests.support import checkpoints
from tests.support.server import alive, forked_command
from tests.support.streams import GATE, Stream, held_stream, release
from tests.system.several.config_file import ROOM_FOR_ONE


def states(server):
    return {model["name"]: model["state"] for model in server.status()["models"]}


def pids(server):
    return {each["model"]: each["shards"][0]["pid"] for each in server.status()["replicas"] if each["shards"]}


def answer(server, model, protocol="grpc"):
    result = Stream(server, "Once", protocol, model=model).result()
    assert result.error is None
    return result.text


def test_each_request_gets_the_model_that_it_names_and_a_broken_one_harms_no_other(
    launch, config, tiny, other, tmp_path
):
    broken = checkpoints.copy(tiny, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    models = {"a": {"id": tiny}, "broken": {"id": broken}, "b": {"id": other, "aliases": ["gpt-4o"]}}
    arguments = [config.write(models)]
    server = launch({"server.max_queue": 2}, model=None, arguments=arguments, fault=GATE, forked=True, wait=False)
    server.wait_event("ready")
    server.wait(lambda: server.get("/health").status_code == 200)
    assert states(server) == {"a": "ready", "broken": "failed", "b": "ready"}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == ["a", "b", "gpt-4o"]

    first, second = answer(server, "a"), answer(server, "b")
    assert first != second
    assert [answer(server, name, "http") for name in (None, "tgi", "gpt-4o")] == [first, first, second]
    in_a_helper = {"prompt": "Once", "user": "x" * 100_000, "max_tokens": 60, "temperature": 0}
    completion = client.completions.create(model="b", extra_body={"ignore_eos": True}, **in_a_helper)
    assert (completion.model, completion.choices[0].text) == ("b", second)
    with pytest.raises(openai.NotFoundError, match="'c' is not served here; these are: 'a', 'broken', 'b', 'gpt-4o'"):
        client.completions.create(model="c", prompt="Once")
    with pytest.raises(ClientError, match=r"'broken' is not accepting requests \(failed\).*Git LFS"):
        server.client.generate("Once", model="broken")
    printed = forked_command("generate", "--address", server.grpc, "--model", "b", "--raw", "--max-tokens", 5, "Once")
    assert printed.stdout == server.client.generate("Once", model="b", max_tokens=5, temperature=0).text + "\n"

    # The first model's queue is full and its shard is killed. Then the router is.
    streams = [held_stream(server, "Once", "http", model="a"), Stream(server, "Once", "http", model="a")]
    server.wait(lambda: server.metric("launcher_requests_live", model="a") == 2)
    assert server.post("/v1/completions", model="a", prompt="Once").status_code == 429
    streams.append(held_stream(server, "Once", "http", model="b"))
    before = pids(server)
    os.kill(before["a"], signal.SIGKILL)
    server.wait_restarts(1)
    os.kill(server.status()["router_pid"], signal.SIGKILL)
    release(server)
    assert [stream.result().text for stream in streams] == [first, first, second]
    assert pids(server)["b"] == before["b"]
    assert server.incidents("process", "model") == [("shard", "a"), ("router", None)]

    def count(outcome):
        return [server.metric("launcher_requests_total", model=name, outcome=outcome) for name in models]

    server.wait(lambda: count("finished") == [5, 0, 6])
    assert (count("overloaded"), count("unavailable")) == ([1, 0, 0], [0, 1, 0])
    assert [server.metric("launcher_incidents_total", model=name) for name in models] == [1, 0, 0]
    assert server.metric("launcher_model_state", model="broken", state="failed") == 1
    shown = forked_command("status", "--url", server.url).stdout
    assert ["b", "generate", "ready", "1"] in [line.split() for line in shown.splitlines()]


def test_a_reload_adds_changes_and_removes_a_model_beside_a_running_stream(launch, config, tiny, other):
    server = launch(model=None, arguments=[config.write({"a": {"id": tiny}})], fault=GATE, forked=True)
    expected = answer(server, "a")
    before = pids(server)

    def reload(models):
        generation = server.status()["generation"]
        config.write(models)
        server.process.send_signal(signal.SIGHUP)
        server.wait(lambda: server.status()["generation"] > generation)

    reload({"b": {"id": other}, "a": {"id": tiny}})
    assert answer(server, None) == answer(server, "b") != expected
    reload({"b": {"id": tiny}, "a": {"id": tiny}})
    assert answer(server, "b") == expected

    server.wait_event("reloaded", 2)
    removed = pids(server)["b"]
    streams = [held_stream(server, "Once", "http", model=name) for name in "ab"]
    reload({"a": {"id": tiny}})
    assert server.post("/v1/completions", model="b", prompt="Once").status_code == 404
    release(server)
    assert [stream.result().text for stream in streams] == [expected, expected]
    server.wait(lambda: not alive(removed))
    assert pids(server) == before
    server.assert_untroubled()


def test_models_on_demand_take_turns_and_leave_nothing_behind(launch, config, tiny, other):
    on_demand = {"load": "demand", "quantize": "int8"}
    models = {"a": {"id": tiny, **on_demand}, "b": {"id": other, "idle_timeout": 0.5, **on_demand}}
    server = launch(model=None, arguments=[config.write(models)], fault=GATE + ROOM_FOR_ONE, forked=True)
    assert (states(server), pids(server)) == ({"a": "unloaded", "b": "unloaded"}, {})
    assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["a", "b"]
    expected = {name: answer(server, name) for name in "ba"}

    live = held_stream(server, "Once", "http", model="a")
    waiting = Stream(server, "Once", "http", model="b")
    server.wait(lambda: states(server) == {"a": "draining", "b": "starting"})
    behind = Stream(server, "Once", model="a")
    server.wait(lambda: server.metric("launcher_requests_held") == 2)
    assert server.get("/health").json()["state"] == "ready"
    release(server)
    assert [stream.result().text for stream in (live, waiting, behind)] == [expected[name] for name in "aba"]
    assert "".join(event["model"] for event in server.events("loading on demand")) == "baba"

    answer(server, "b")
    shard = pids(server)["b"]
    server.wait(lambda: states(server) == {"a": "unloaded", "b": "unloaded"} and not alive(shard))
    launcher = psutil.Process(server.process.pid)
    server.wait(
        lambda: not any("packed weights" in target for target in open_files(launcher)), "packed weights to be freed"
    )
    server.assert_untroubled()


def open_files(process):
    entries = os.scandir(f"/proc/{process.pid}/fd")
    return [os.path.realpath(entry) for entry in entries]


def test_weights_that_change_while_a_model_is_unloaded_are_loaded(launch, config, tiny, other, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path / "model")
    models = {"a": {"id": other}, "b": {"id": folder, "load": "demand"}, "as it was": {"id": tiny}}
    server = launch(model=None, arguments=[config.write(models)], forked=True)
    before = pids(server)
    checkpoints.edit_tensors(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert answer(server, "b") != answer(server, "as it was")
    assert before.items() < pids(server).items()
