"""Other people's processes under the same supervisor."""

import json
import os
import signal
import sys
import textwrap

import httpx
import pytest

from tests.support.hardware import machine
from tests.support.local import preflight
from tests.support.server import alive, command, free_port

QUICK = {"supervisor.stall_timeout": 1.5, "supervisor.startup_stall_timeout": 3}
HANGS_AS_REPORTED = """
import subprocess, sys, threading, time

def tick():
    while True:
        print(time.strftime("%H:%M:%S"), "waiting for the device", flush=True)
        open("/proc/loadavg").read()
        time.sleep(0.2)

def create_predictor():
    helper = subprocess.Popen(["sh", "-c", "exit 7"])
    threading.Event().wait()

threading.Thread(target=tick, daemon=True).start()
try:
    open("hung", "x")
except FileExistsError:
    print("listening")
    time.sleep(1000)
create_predictor()
"""
DRAINS = """
import os, signal, subprocess, sys, time

def finish(*_):
    print("finishing")
    while not os.path.exists("may end"):
        time.sleep(0.01)
    sys.exit(3)

signal.signal(signal.SIGTERM, finish)
print("listening", subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)
time.sleep(1000)
"""


def table(name, script=None, **keys):
    keys = {"name": name, **({"command": [sys.executable, "-c", textwrap.dedent(script)]} if script else {}), **keys}
    return "[[worker]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


@pytest.fixture
def supervise(launch, tmp_path):
    def start(*tables, settings=QUICK, model=None, **options):
        (tmp_path / "config.toml").write_text("".join(tables))
        return launch(settings, model=model, arguments=[tmp_path / "config.toml"], **options)

    return start


def workers(server):
    return {each["name"]: each for each in server.status()["workers"]}


def wait_ready(server, name, restarts):
    server.wait(lambda: {"state": "ready", "restarts": restarts}.items() <= workers(server)[name].items(), name)
    return workers(server)[name]["pid"]


def test_a_real_server_is_killed_stalled_diagnosed_and_restarted(supervise, tmp_path):
    port = free_port()
    (tmp_path / "app.py").write_text("import fastapi\napp = fastapi.FastAPI()\napp.get('/health')(lambda: 'fine')")
    uvicorn, url = [sys.executable, "-m", "uvicorn", "app:app", f"--port={port}"], f"http://127.0.0.1:{port}/health"
    server = supervise(table("web", command=uvicorn, ready_url=url), settings={"supervisor.stall_timeout": 2})
    assert any("Uvicorn running" in event["event"] and event["worker"] == "web" for event in server.events())
    assert "no [model]" in server.post("/v1/completions", prompt="a").json()["error"]["message"]

    os.kill(wait_ready(server, "web", 0), signal.SIGKILL)
    os.kill(stopped := wait_ready(server, "web", 1), signal.SIGSTOP)
    server.wait(lambda: server.get("/health").status_code == 503)
    wait_ready(server, "web", 2)
    killed, stalled = server.status()["incidents"]
    assert (killed["summary"], killed["worker"]) == ("worker web was killed by SIGKILL", "web")
    assert (stalled["cause"], stalled["pid"], "main thread stopped" in stalled["evidence"][0]) == (
        "stalled",
        stopped,
        True,
    )
    assert httpx.get(url, trust_env=False).json() == "fine"
    assert server.metric("launcher_worker_restarts_total", worker="web") == 2
    assert "web" in command("status", "--url", server.url).stdout
    server.process.terminate()
    assert server.wait_exit() == 0
    assert any("Application shutdown complete" in event["event"] for event in server.events())


def test_a_start_that_hangs_beside_a_ticking_thread(supervise):
    server = supervise(table("paddle", HANGS_AS_REPORTED, ready_log="listening"))
    (incident,) = server.status()["incidents"]
    assert (incident["cause"], incident["phase"], incident["action"]) == ("stalled", "starting", "restarted")
    threads, zombie = incident["evidence"]
    assert "main thread sleeping" in threads
    assert "exited with code 7 and is an unreaped zombie" in zombie
    if "Permission" in incident["stack"]:
        pytest.skip("py-spy may not read other processes here")
    assert "create_predictor" in incident["stack"]
    assert "import subprocess" not in incident["stack"]


def test_a_slow_start_is_no_stall_and_a_silent_worker_is_only_reported(supervise):
    slow = "import time\nfor step in range(20):\n    %s; time.sleep(0.2)\nprint('listening'); time.sleep(1000)"
    server = supervise(
        table("reads", slow % "open('/dev/zero', 'rb').read(1 << 20)", ready_log="listening"),
        table("prints", slow % "print('layer', step)", ready_log="listening"),
        table("polls", "import time\nwhile True: time.sleep(0.1)"),
        table("silent", command=["sleep", "1000"]),
    )
    server.wait_event("incident")
    (incident,) = server.status()["incidents"]
    assert (incident["worker"], incident["cause"], incident["action"]) == ("silent", "stalled", "left running")
    assert {(each["state"], each["restarts"]) for each in workers(server).values()} == {("ready", 0)}


def test_clean_exits_and_failures(supervise):
    server = supervise(table("once", command=["true"]), table("again", command=["true"], restart="always"), wait=False)
    server.wait(lambda: workers(server).get("again", {}).get("restarts", 0) >= 2)
    assert (workers(server)["once"]["state"], workers(server)["once"]["restarts"]) == ("exited", 0)
    assert server.status()["incidents"] == []
    assert supervise(table("once", command=["true"]), wait=False).wait_exit() == 0
    failing = supervise(
        table("bad", "exit('no licence')", ready_log="up"), settings={"supervisor.max_restarts": 2}, wait=False
    )
    assert failing.wait_exit() == 75
    assert [each["log_tail"] for each in failing.events("incident")] == [["no licence"]] * 3


@pytest.mark.parametrize("obeys", [True, False])
def test_a_drain_waits_for_the_worker_and_reaps_its_tree(supervise, tmp_path, obeys):
    server = supervise(
        table("w", DRAINS, ready_log="listening"), settings={"supervisor.drain_timeout": 60 if obeys else 1}
    )
    orphan = next(int(each["event"].split()[1]) for each in server.events() if each["event"].startswith("listening"))
    server.process.terminate()
    server.wait_event("finishing")
    if obeys:
        assert (server.get("/livez").status_code, server.get("/health").status_code) == (200, 503)
        (tmp_path / "may end").touch()
    assert (server.wait_exit(), alive(orphan), server.events("incident")) == (0, False, [])


def test_a_reload_replaces_only_what_changed_and_restores_it_after_a_failure(supervise, tmp_path):
    def reload(*tables):
        (tmp_path / "config.toml").write_text("".join(tables))
        server.process.send_signal(signal.SIGHUP)

    def sleeper(name, seconds=1000):
        return table(name, command=["sh", "-c", f"echo up; exec sleep {seconds}"], ready_log="up")

    server = supervise(sleeper("kept"), sleeper("changed"), sleeper("gone"), settings={"supervisor.max_restarts": 0})
    before = workers(server)
    reload(sleeper("kept"), sleeper("changed", 999), sleeper("new"))
    server.wait_event("reloaded")
    server.wait(lambda: server.status()["generation"] == 2)
    assert [name for name, each in before.items() if alive(each["pid"])] == ["kept"]
    assert list(workers(server)) == ["kept", "changed", "new"]

    reload(sleeper("kept"), table("changed", command=["false"], ready_log="up"))
    assert "worker changed exited with code 1" in server.wait_event("reload failed; the old config stays")["reason"]
    server.wait(lambda: [each["state"] for each in workers(server).values()] == ["ready"] * 3)
    assert workers(server)["kept"]["pid"] == before["kept"]["pid"]


def test_a_failed_worker_leaves_the_model_serving(supervise, tiny):
    server = supervise(
        table("bad", command=["false"], ready_log="up"), model=tiny, settings={"supervisor.max_restarts": 0}, wait=False
    )
    server.wait_event("ready")
    server.wait(lambda: server.get("/health").status_code == 200)
    assert (server.status()["state"], workers(server)["bad"]["state"]) == ("degraded", "failed")
    assert server.client.generate("a", max_tokens=1).completion_tokens == 1


def test_a_workers_gpus_are_kept_out_of_the_plan(tiny, tmp_path):
    def plan(gpus, settings=None):
        (file := tmp_path / "config.toml").write_text(table("w", command=["true"], gpus=gpus))
        return preflight(tiny, settings, machine("L4", "L4", "L4"), file)

    checked = plan([1])
    assert list(checked.worker_gpus["w"].devices) == ["GPU-1"]
    assert [list(group.devices) for group in checked.plan.replicas] == [["GPU-0"], ["GPU-2"]]
    assert "worker w names 3" in plan([3]).problems[0]
    assert "have every GPU" in plan([0, 1, 2]).problems[0]
    assert "both name L4 (GPU-1)" in plan([1], {"shards.gpus": "0,1"}).problems[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("w", command="python serve.py"), "line 3: worker.command: should be a list of arguments"),
        (table("w", command=["python serve.py"]), "give each argument its own string"),
        (table("w", command=["./serve"]), "serve is missing or not executable"),
        (table("w", command=["true"], cwd="absent"), "absent is not a folder"),
        (table("w", command=["true"]) + table("x", command=["true"], ready_log="("), "line 7: worker.ready_log"),
        (table("w", command=["true"], ready="x"), "did you mean worker.ready_"),
        (table("w", command=["true"]) * 2, "2 workers are named w"),
        (table("w"), "worker.command is required"),
        (table("w", command=["true"]).replace("[[worker]]", "[worker]"), "write [[worker]]"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_table_is_explained(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    result = command("check", tmp_path / "config.toml")
    assert (result.returncode, message in result.stdout) == (78, True), result.stdout


@pytest.mark.parametrize("program", ["false", "true"])
def test_the_only_worker_comes_back_if_its_successor_never_gets_ready(supervise, tmp_path, program):
    server = supervise(
        table("w", command=["sh", "-c", "echo up; exec sleep 1000"], ready_log="up"),
        settings={"supervisor.max_restarts": 0},
    )
    (tmp_path / "config.toml").write_text(table("w", command=[program], ready_log="up", restart="always"))
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reload failed; the old config stays")
    server.wait_event("worker ready", 2)


def test_a_broken_worker_does_not_veto_a_reload_that_leaves_it_unchanged(supervise):
    tables = table("bad", command=["false"], ready_log="up"), table("good", command=["sleep", "1000"])
    server = supervise(*tables, settings={"supervisor.max_restarts": 0}, wait=False)
    server.wait_event("ready")
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reloaded")


def test_a_log_of_our_own_probes_is_no_progress(supervise, tmp_path):
    (tmp_path / "app.py").write_text("import fastapi\napp = fastapi.FastAPI()")
    uvicorn = [sys.executable, "-m", "uvicorn", "app:app", f"--port={(port := free_port())}"]
    server = supervise(table("web", command=uvicorn, ready_url=f"http://127.0.0.1:{port}/helth"), wait=False)
    incident = server.wait_event("incident")
    assert (incident["cause"], incident["evidence"][-1]) == ("stalled", "ready_url: HTTP Error 404: Not Found")


def test_a_second_signal_is_no_failure(supervise):
    server = supervise(table("w", DRAINS, ready_log="listening"))
    server.process.terminate()
    server.wait_event("finishing")
    server.wait(lambda: server.process.terminate() or server.events("stopping at once"))
    assert (server.wait_exit(), server.events("incident")) == (0, [])
