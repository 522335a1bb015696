"""Other people's processes under the same supervisor."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import httpx
import psutil
import pytest

from tests.support.hardware import machine
from tests.support.local import config, preflight_of
from tests.support.server import alive, forked_command, free_port, wait_until

QUICK = {"supervisor.stall_timeout": 2, "supervisor.startup_stall_timeout": 2}
NO_RESTARTS = {"supervisor.max_restarts": 0}
HANGS_BESIDE_A_TICKING_THREAD = """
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
STARTS_SLOWLY = """
import time
for step in range(15):
    {work}
    time.sleep(0.2)
print("listening")
time.sleep(1000)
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
APP = """
async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200 if scope["path"] == "/health" else 404})
        await send({"type": "http.response.body", "body": b"fine"})
"""


def table(name, script=None, **keys):
    """A `[[worker]]` table, whose command may be given as a Python script."""
    if script:
        keys["command"] = [sys.executable, "-c", textwrap.dedent(script)]
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in {"name": name, **keys}.items()]
    return "[[worker]]\n" + "".join(lines)


def sleeper(name, seconds=1000):
    return table(name, command=["sh", "-c", f"echo up; exec sleep {seconds}"], ready_log="up")


@pytest.fixture
def supervise(launch, tmp_path):
    def start(*tables, settings=None, model=None, **options):
        (tmp_path / "config.toml").write_text("".join(tables))
        return launch(settings, model=model, arguments=[tmp_path / "config.toml"], **options)

    return start


@pytest.fixture
def uvicorn(tmp_path):
    """The command of a web server that has only /health, and its address."""
    (tmp_path / "app.py").write_text(APP)
    port = free_port()
    return [sys.executable, "-m", "uvicorn", "app:app", f"--port={port}"], f"http://127.0.0.1:{port}"


def workers(server):
    return {each["name"]: each for each in server.status()["workers"]}


def wait_ready(server, name, restarts):
    """Returns the worker's pid."""
    server.wait(lambda: workers(server)[name].items() >= {"state": "ready", "restarts": restarts}.items(), name)
    return workers(server)[name]["pid"]


def test_a_real_server_is_killed_stalled_diagnosed_and_restarted(supervise, uvicorn):
    command, address = uvicorn
    url = f"{address}/health"
    server = supervise(table("web", command=command, ready_url=url), settings={"supervisor.stall_timeout": 2})
    assert any("Uvicorn running" in event["event"] and event["worker"] == "web" for event in server.events())
    assert "no [model]" in server.post("/v1/completions", prompt="a").json()["error"]["message"]

    os.kill(wait_ready(server, "web", restarts=0), signal.SIGKILL)
    second_pid = wait_ready(server, "web", restarts=1)
    os.kill(second_pid, signal.SIGSTOP)
    server.wait(lambda: server.get("/health").status_code == 503)
    wait_ready(server, "web", restarts=2)
    killed, stalled = server.incidents()
    assert (killed["summary"], killed["worker"]) == ("worker web was killed by SIGKILL", "web")
    assert (stalled["cause"], stalled["pid"]) == ("stalled", second_pid)
    assert "main thread stopped" in stalled["evidence"][0]
    assert httpx.get(url, trust_env=False).text == "fine"
    assert server.metric("launcher_worker_restarts_total", worker="web") == 2
    assert "web" in forked_command("status", "--url", server.url).stdout

    server.process.terminate()
    assert server.wait_exit() == 0
    assert any("Application shutdown complete" in event["event"] for event in server.events())


def test_a_stranger_on_the_ready_url_does_not_make_a_worker_ready(supervise, uvicorn, tmp_path):
    command, address = uvicorn
    late = ["sh", "-c", '[ -e go ] || sleep 1000; exec "$@"', "sh", *command]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as stranger:
        try:
            wait_until(lambda: psutil.Process(stranger.pid).net_connections("tcp"))
            settings = {"supervisor.startup_stall_timeout": 3}
            server = supervise(table("web", command=late, ready_url=f"{address}/health"), settings=settings, wait=False)
            assert "another process was answering there" in server.wait_event("incident")["evidence"][-1]
            assert not server.events("ready")
        finally:
            stranger.terminate()
    (tmp_path / "go").touch()
    server.wait_ready()


def test_a_log_of_our_own_requests_is_no_progress(supervise, uvicorn):
    command, address = uvicorn
    misspelled = table("web", command=command, ready_url=f"{address}/helth")
    server = supervise(misspelled, settings={"supervisor.startup_stall_timeout": 3}, wait=False)
    incident = server.wait_event("incident")
    assert incident["cause"] == "stalled"
    assert incident["evidence"][-1] == "ready_url: HTTP Error 404: Not Found"


def test_a_start_that_hangs_beside_a_ticking_thread(supervise):
    server = supervise(table("paddle", HANGS_BESIDE_A_TICKING_THREAD, ready_log="listening"), settings=QUICK)
    (incident,) = server.incidents()
    assert incident.items() >= {"cause": "stalled", "phase": "starting", "action": "restarted"}.items()
    threads, zombie = incident["evidence"]
    assert "main thread sleeping" in threads
    assert "exited with code 7 and is an unreaped zombie" in zombie
    if "Permission" in incident["stack"]:
        pytest.skip("py-spy may not read other processes here")
    assert "create_predictor" in incident["stack"]
    assert "import subprocess" not in incident["stack"]


def test_a_slow_start_is_no_stall_and_a_silent_worker_is_only_reported(supervise):
    server = supervise(
        table("reads", STARTS_SLOWLY.format(work="open('/dev/zero', 'rb').read(1 << 20)"), ready_log="listening"),
        table("prints", STARTS_SLOWLY.format(work="print('layer', step)"), ready_log="listening"),
        table("polls", "import time\nwhile True: time.sleep(0.1)"),
        table("silent", command=["sleep", "1000"]),
        settings=QUICK,
    )
    server.wait(server.incidents)
    assert server.incidents("worker", "cause", "action") == [("silent", "stalled", "left running")]
    assert {(each["state"], each["restarts"]) for each in workers(server).values()} == {("ready", 0)}


def test_the_launcher_exits_as_its_only_worker_does(supervise):
    assert supervise(table("once", command=["true"]), wait=False).wait_exit() == 0
    bad = table("bad", "exit('no licence')", ready_log="up")
    failing = supervise(bad, settings={"supervisor.max_restarts": 2}, wait=False)
    assert failing.wait_exit() == 75
    assert [each["log_tail"] for each in failing.events("incident")] == [["no licence"]] * 3


@pytest.mark.parametrize(("obeys", "drain_timeout"), [(True, 60), (False, 1)])
def test_a_drain_waits_for_the_worker_and_reaps_its_tree(supervise, tmp_path, obeys, drain_timeout):
    settings = {"supervisor.drain_timeout": drain_timeout}
    server = supervise(table("w", DRAINS, ready_log="listening"), settings=settings)
    (line,) = [each["event"] for each in server.events() if each["event"].startswith("listening")]
    descendant = int(line.split()[1])
    server.process.terminate()
    server.wait_event("finishing")
    if obeys:
        server.wait(lambda: server.get("/health").status_code == 503)
        assert server.get("/livez").status_code == 200
        (tmp_path / "may end").touch()
    assert server.wait_exit() == 0
    assert not alive(descendant)
    assert server.events("incident") == []


def test_a_reload_replaces_only_what_changed_and_restores_it_after_a_failure(supervise, tmp_path):
    def reload(*tables):
        (tmp_path / "config.toml").write_text("".join(tables))
        server.process.send_signal(signal.SIGHUP)

    server = supervise(sleeper("kept"), sleeper("changed"), sleeper("gone"), settings=NO_RESTARTS)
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
    server = supervise(table("bad", command=["false"], ready_log="up"), model=tiny, settings=NO_RESTARTS, wait=False)
    server.wait_event("ready")
    server.wait(lambda: server.get("/health").status_code == 200 and workers(server)["bad"]["state"] == "failed")
    assert server.status()["state"] == "degraded"
    assert server.client.generate("a", max_tokens=1).completion_tokens == 1


def test_a_workers_gpus_are_kept_out_of_the_plan(tiny, tmp_path):
    def plan(gpus, settings=None):
        file = tmp_path / "config.toml"
        file.write_text(table("w", command=["true"], gpus=gpus))
        return preflight_of(config(tiny, settings, file), machine("L4", "L4", "L4"))

    checked = plan([1])
    assert list(checked.worker_gpus["w"].devices) == ["GPU-1"]
    assert [list(group.devices) for group in checked.models[0].plan.replicas] == [["GPU-0"], ["GPU-2"]]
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
    result = forked_command("check", tmp_path / "config.toml")
    assert result.returncode == 78
    assert message in result.stdout
