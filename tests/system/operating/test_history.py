"""The history through real launchers. Most have a worker in place of a model, which starts in a moment."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import launcher
from shard_proto.v1.inference_pb2 import Incident
from tests.launcher.history.samples import fill, hung_mount, read, small_disk
from tests.support.hub import MockHub
from tests.support.server import forked_command, free_port, wait_until

CANNOT = "incidents cannot be stored"
UNCLEAN = "the last run ended uncleanly"
WORKER = '[[worker]]\nname = "w"\ncommand = ["sh", "-c", "echo $SAYS; exec sleep 600"]\nready_log = "."\n'


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(f'supervisor.state_dir = "state"\n{WORKER}env.SAYS = "up"\n')
    return path


@pytest.fixture
def serve(launch, config):
    return lambda settings=None, **options: launch(
        settings, model=None, arguments=[config], **{"forked": True} | options
    )


def kill_worker(server):
    """Returns its pid once the next one is ready."""
    before = server.wait(lambda: (worker := server.status()["workers"][0])["state"] == "ready" and worker)
    os.kill(before["pid"], signal.SIGKILL)
    server.wait(lambda: server.status()["workers"][0]["restarts"] > before["restarts"])
    return before["pid"]


def said(server, words):
    return [event for event in server.events() if event["event"].startswith(words)]


def causes(incidents):
    return [(each["process"], each["cause"]) for each in incidents]


def from_command(*arguments, env=None):
    result = forked_command("incidents", "--json", *arguments, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def stop(server):
    server.process.terminate()
    assert server.wait_exit() == 0


def test_incidents_outlive_a_killed_launcher_and_the_next_start_says_so_once(serve, config, tmp_path):
    first = serve()
    pid = kill_worker(first)
    wait_until(lambda: read(tmp_path / "state"))
    (original,) = first.incidents()
    first.close()
    assert causes(from_command(config)) == [("worker", "killed"), ("launcher", "unclean_exit")]

    second = serve()
    second.wait(lambda: said(second, UNCLEAN))
    assert "the machine has not rebooted" in said(second, UNCLEAN)[0]["event"]
    later_pid = kill_worker(second)
    history = second.get("/incidents").json()
    assert [each["pid"] for each in history] == [pid, first.process.pid, later_pid]
    assert history[0].items() >= original.items()
    assert all(each.keys() >= set(Incident.DESCRIPTOR.fields_by_name) for each in history)
    assert second.incidents("pid") == [(later_pid,)]
    assert [each["pid"] for each in from_command("--url", second.url)] == [pid, first.process.pid, later_pid]
    for limit, count in (("0", 0), ("2", 2), ("99", 3)):
        assert [each["pid"] for each in second.get(f"/incidents?limit={limit}").json()] == [
            each["pid"] for each in history[3 - count :]
        ]
    for limit in ("-1", "many", "9" * 5000):
        assert "limit: should be" in second.get(f"/incidents?limit={limit}").json()["error"]["message"]

    config.write_text(config.read_text().replace('"state"', '"elsewhere"'))
    second.process.send_signal(signal.SIGHUP)
    refusal = second.wait_event("reload failed; the old config stays")
    assert refusal["reason"] == "only a restart can change supervisor.state_dir"
    stop(second)
    assert len(said(second, UNCLEAN)) == 1
    assert len(read(tmp_path / "state")) == 3


def test_what_ends_a_launcher_or_its_start_is_stored_before_it_exits(serve, config, tmp_path):
    config.write_text(config.read_text().replace("exec sleep 600", "exit 3"))
    assert serve({"supervisor.max_restarts": 0}, wait=False).wait_exit() == 75
    assert serve({"supervisor.sparse": 1}, wait=False).wait_exit() == 78
    crash, gave_up, refused = read(tmp_path / "state")
    assert (crash["exit_code"], crash["log_tail"]) == (3, ["up"])
    assert [(each["cause"], each["exit_code"]) for each in (gave_up, refused)] == [("gave_up", 75), ("gave_up", 78)]
    assert "exited with code 3" in gave_up["summary"]
    assert "supervisor.sparse" in refused["summary"]


@pytest.mark.long
def test_two_launchers_that_are_both_pid_1_share_the_default_folder(serve, config, tmp_path):
    prefix = ["unshare", "-rpf", "--mount-proc", "--kill-child"]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs pid namespaces")
    config.write_text(f'{WORKER}env.SAYS = "up"\n')
    env = {"XDG_STATE_HOME": str(tmp_path)}
    ports = [{"server.http_port": free_port(), "server.grpc_port": 0} for _ in range(2)]
    one, other = (serve(each, env=env, prefix=prefix, forked=False) for each in ports)
    assert [server.status()["launcher_pid"] for server in (one, other)] == [1, 1]
    assert from_command(env=os.environ | env) == []

    for server in (one, other, other):
        restarts = server.status()["workers"][0]["restarts"]
        server.wait(lambda: [each.kill() for each in server.processes() if each.arguments == ["sleep", "600"]])  # noqa: B023
        server.wait(lambda: server.status()["workers"][0]["restarts"] > restarts)  # noqa: B023
    wait_until(lambda: len(read(tmp_path / "shardkeeper")) == 3)
    assert [len(server.get("/incidents").json()) for server in (one, other)] == [1, 2]

    one.close()
    successor = serve(ports[0], env=env, prefix=prefix, forked=False)
    successor.wait(lambda: said(successor, UNCLEAN))
    assert causes(successor.get("/incidents").json()) == [("worker", "killed"), ("launcher", "unclean_exit")]
    assert (len(other.get("/incidents").json()), said(other, UNCLEAN)) == (2, [])
    assert len(from_command(env=os.environ | env)) == 4


@pytest.mark.long
def test_a_full_disk_costs_only_the_history_and_only_until_there_is_room(serve, tmp_path):
    with small_disk(tmp_path / "state") as disk:
        server = serve()
        pids = [kill_worker(server)]
        wait_until(lambda: read(disk))
        fill(disk)
        pids += [kill_worker(server), kill_worker(server)]
        server.wait(lambda: said(server, CANNOT))
        assert [each["pid"] for each in server.get("/incidents").json()] == pids
        assert len(read(disk)) == 1
        (disk / "ballast").unlink()
        server.wait_event("incidents are being stored again")
        assert [each["pid"] for each in server.get("/incidents").json()] == [each["pid"] for each in read(disk)] == pids
        stop(server)
        assert len(said(server, CANNOT)) == 1


@pytest.mark.long
def test_a_hung_mount_holds_up_neither_the_start_nor_a_recovery_nor_the_route_nor_the_stop(serve, tmp_path):
    with hung_mount(tmp_path / "state"):
        server = serve()
        pid = kill_worker(server)
        assert [each["pid"] for each in server.get("/incidents").json()] == [pid]
        router = server.status()["router_pid"]
        os.kill(router, signal.SIGKILL)
        server.wait(lambda: [each["pid"] for each in server.get("/incidents").json()] == [pid, router])
        server.wait(lambda: said(server, CANNOT))
        stop(server)
        (warning,) = said(server, CANNOT)
        assert "has not answered" in warning["reason"]
        assert said(server, "cannot be killed") == []


def test_no_child_inherits_a_descriptor_in_the_folder(serve, tmp_path):
    """It would close that on its way to exec, and so wait for a mount that has hung since the start."""
    server = serve()
    wait_until(lambda: list(tmp_path.glob("state/history/run-*")))
    process = psutil.Process(server.process.pid)
    wait_until(lambda: not [file for file in process.open_files() if file.path.startswith(str(tmp_path))], timeout=10)
    assert read(tmp_path / "state") == []


@pytest.mark.long
def test_a_pipeline_keeps_a_history_only_where_it_is_told_to(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "default"))
    for settings in ({}, {"state_dir": tmp_path / "named"}):
        with pytest.raises(launcher.StartError, match="does not exist"):
            launcher.pipeline(tmp_path / "no model", device="cpu", **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["named"]
    assert causes(read(tmp_path / "named")) == [("launcher", "gave_up")]


def report(tmp_path, *arguments, env=None):
    result = forked_command("report", "--output", tmp_path / "report.json", *arguments, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads((tmp_path / "report.json").read_text())


def test_a_report_has_every_part_and_no_secret_and_leaves_the_server_alone(launch, tiny, tmp_path):
    script = "import os, sys, time; print('asked about SECRET-1', sys.argv, os.environ['A']); time.sleep(600)"
    (tmp_path / "key").write_text("SECRET-2\n")
    config = tmp_path / "config.toml"
    config.write_text(f"""
        model = {{ id = "{tiny}", template_kwargs = {{ system = "SECRET-3", enable_thinking = false }} }}
        server = {{ api_key_file = "key", http_port = {free_port()}, grpc_port = 0 }}
        shards.device = "cpu"
        supervisor.state_dir = "state"
        key = [{{ name = "team", key = "SECRET-4" }}]
        [[worker]]
        name = "w"
        command = ["{sys.executable}", "-c", "{script}", "--token", "SECRET-5"]
        env.A = "SECRET-6"
        ready_log = "asked"
    """)
    fault = """
    if role == "shard":
        @around("shard.engine.loop:EngineLoop._handle_command")
        def quote_the_prompt(obey, *arguments):
            if triggered():
                print("SECRET-7")
                raise ValueError("SECRET-8")
            obey(*arguments)
    """
    server = launch({"server.http_port": None}, model=None, arguments=[config], fault=fault, forked=True)
    server.http.headers["authorization"] = "Bearer SECRET-2"
    kill_worker(server)
    server.trigger()
    assert server.post("/v1/completions", prompt="SECRET-9", max_tokens=1).status_code == 200
    history = server.get("/incidents")
    assert all(f"SECRET-{number}" in history.text for number in (1, 5, 6, 7, 8))
    assert server.get("/incidents", headers={"authorization": "Bearer other"}).status_code == 401

    running = report(tmp_path, config)
    assert running["missing"] == {}
    assert running["status"]["launcher_pid"] == server.process.pid
    assert running["settings"]["model"][0]["template_kwargs"]["enable_thinking"] is False
    assert running["plan"]["family"] == "llama"
    assert running["hardware"]["cpu_cores"] > 0
    assert running["versions"].keys() >= {"shardkeeper", "python", "torch"}
    assert len(server.incidents()) == 2
    stop(server)

    stopped = report(tmp_path, config)
    assert (stopped["status"], list(stopped["missing"])) == (None, ["status"])
    for each in (running, stopped):
        assert causes(each["incidents"]) == [("worker", "killed"), ("shard", "exception")]
        assert "in quote_the_prompt" in each["incidents"][1]["stack"]
        assert "SECRET" not in json.dumps(each)
    assert (tmp_path / "report.json").stat().st_mode & 0o077 == 0


@pytest.mark.long
def test_a_report_needs_no_valid_config_and_asks_the_hub_nothing(config, tmp_path):
    nowhere = f"--url=127.0.0.1:{free_port()}"
    config.write_text('[server]\napi_key = "SECRET')
    broken = report(tmp_path, config, nowhere)
    assert broken["missing"].keys() == {"settings", "plan", "status"}
    assert "not valid TOML" in broken["missing"]["settings"]
    assert broken["hardware"]["cpu_cores"] > 0
    assert "SECRET" not in json.dumps(broken)

    hub = MockHub({"config.json": b"{}"})
    try:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        uncached = report(tmp_path, "owner/model", "--set=shards.device=cpu", nowhere, env=os.environ | env)
        assert hub.requests == []
    finally:
        hub.close()
    assert "not fully cached" in uncached["missing"]["plan"]
    assert uncached["settings"]["model"][0]["id"] == "owner/model"
