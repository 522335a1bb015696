"""deploy/shardkeeper.service, as it is, under a real systemd that systemd-nspawn boots on a read-only root."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.deploy.service import KEY, Service
from tests.deploy.tools import DEPLOY, attempt, repeated, run
from tests.support.server import wait_until

UNIT = "shardkeeper.service"
LAUNCHER = "/opt/shardkeeper/bin/launcher"
CONFIG = '[model]\nid = "/srv/model"\n'


class Machine(Service):
    def __init__(self, init_pid, settings):
        enter = ["nsenter", f"--target={init_pid}", "--all", "env", "--ignore-environment", "PATH=/usr/bin:/bin"]
        super().__init__("http://127.0.0.1:8000", enter)
        self.config = settings / "config.toml"

    def systemctl(self, verb):
        return self.run("systemctl", verb, UNIT)

    def show(self, name):
        return self.run("systemctl", "show", "--value", f"--property={name}", UNIT)

    def journal(self):
        return self.run("journalctl", "--output=cat", f"--unit={UNIT}")


def _mounted(stack, image):
    stack.callback(run, "podman", "image", "unmount", image)
    return run("podman", "image", "mount", image)


def _own_cgroups(stack):
    """systemd-nspawn builds its tree in the cgroups that it starts in, so it gets some that can be removed after."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    folders = []
    for mount in psutil.disk_partitions(all=True):
        hierarchy = "name=systemd" if "name=systemd" in mount.opts else {"cgroup2": ""}.get(mount.fstype)
        if hierarchy in paths:
            folder = Path(f"{mount.mountpoint}{paths[hierarchy]}", f"shardkeeper-test-{os.getpid()}")
            folder.mkdir()
            stack.callback(run, "find", folder, "-depth", "-type", "d", "-delete")
            folders.append(folder)
    return folders


def _booted(nspawn):
    """The pid of the machine's systemd, once that takes commands."""
    assert nspawn.poll() is None, "systemd-nspawn has ended"
    for child in psutil.Process(nspawn.pid).children():
        if child.name() == "systemd":
            state = attempt("nsenter", f"--target={child.pid}", "--all", "systemctl", "is-system-running").stdout
            return state.strip() in ("running", "degraded") and child.pid
    return None


@pytest.fixture(scope="module")
def machine(systemd_image, image, model, sandbox, tmp_path_factory):
    """Has the image's /opt/shardkeeper, and the files that docs/deployment.md has an operator write."""
    settings = tmp_path_factory.mktemp("etc")
    settings.chmod(0o755)
    (settings / "api-key").touch(0o600)
    (settings / "api-key").write_text(f"{KEY}\n")
    (settings / "config.toml").touch()
    (settings / "config.toml").chmod(0o644)
    units = tmp_path_factory.mktemp("units")
    run("install", "--mode=644", DEPLOY / UNIT, units)

    with ExitStack() as stack:
        mounts = [f"{_mounted(stack, image)}/opt/shardkeeper:/opt/shardkeeper", f"{model}:/srv/model"]
        mounts += [f"{settings}:/etc/shardkeeper", f"{units}:/etc/systemd/system"]
        command = ["systemd-nspawn", "--boot", f"--directory={_mounted(stack, systemd_image)}", "--volatile=state"]
        command += ["--machine=test", "--register=no", "--keep-unit", "--link-journal=no", "--console=pipe"]
        command += ["--resolv-conf=off", "--timezone=off", *repeated("--bind-ro", mounts)]
        join = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in _own_cgroups(stack))
        nspawn = subprocess.Popen(["sh", "-ec", f'{join}exec "$@"', "sh", *command], stdin=subprocess.DEVNULL)
        stack.enter_context(nspawn)
        stack.callback(nspawn.terminate)  # It passes that on as an orderly shutdown.
        machine = Machine(wait_until(lambda: _booted(nspawn), "systemd to boot"), settings)
        yield machine
        print(machine.journal()[-8000:])  # shown if a test failed


@pytest.fixture
def server(machine):
    machine.config.write_text(CONFIG)
    machine.systemctl("start")
    return machine


def test_a_start_returns_once_the_server_answers(server):
    assert server.get("/health").json()["state"] == "ready"
    assert server.show("StatusText") == "ready"
    assert server.request("GET", "/status", headers={}).status_code == 401
    server.complete()


def test_it_runs_unprivileged_in_its_sandbox(server):
    server.assert_unprivileged(server.run("id", "--user", "shardkeeper"))
    assert server.status()["replicas"][0]["shards"][0]["attention"] == "cpu"


def test_it_serves_the_page(server):
    server.assert_serves_the_page()


def test_systemctl_reloads_it(server):
    pid = server.show("MainPID")
    server.assert_reloads(lambda: server.systemctl("reload"))
    server.wait(lambda: server.show("ActiveState") == "active", "systemd to hear that the reload has ended")
    assert server.show("MainPID") == pid


def test_launcher_reload_reports_a_bad_config_and_the_unit_stays_active(server):
    server.config.write_text(f"{CONFIG}no_such_key = 1\n")
    result = server.attempt("sh", "-c", f"LAUNCHER_API_KEY=$(cat /etc/shardkeeper/api-key) {LAUNCHER} reload")
    assert result.returncode != 0
    assert "no_such_key" in result.stdout + result.stderr
    server.wait(lambda: server.show("ActiveState") == "active", "systemd to hear that the reload has ended")
    server.complete()


def test_two_ranks_can_talk_in_the_sandbox(server):
    server.config.write_text(f'{CONFIG}[shards]\ndevice = "cpu"\ntensor_parallel = 2\n')
    server.systemctl("restart")
    assert len(server.status()["replicas"][0]["shards"]) == 2
    server.complete()
    server.systemctl("stop")


def test_the_launcher_replaces_a_shard_and_the_watchdog_replaces_the_launcher(server):
    pid = server.show("MainPID")
    incident = server.assert_survives_a_shard_kill()
    assert (server.show("MainPID"), server.show("NRestarts")) == (pid, "0")

    server.signal("STOP", pid)
    server.wait(lambda: server.show("NRestarts") == "1" and server.show("ActiveState") == "active", "the restart")
    assert "Watchdog timeout" in server.journal()
    server.complete()
    server.assert_remembers(incident, LAUNCHER, "incidents", "/var/lib/shardkeeper")


def test_a_stop_lets_a_request_finish_and_leaves_no_process(server):
    server.assert_drains(lambda: server.systemctl("stop"))
    assert (server.show("ActiveState"), server.show("Result")) == ("inactive", "success")
    assert server.run("find", "/proc", "-maxdepth", "1", "-ignore_readdir_race", "-user", "shardkeeper") == ""


def test_a_config_that_can_never_work_is_not_tried_again(machine):
    machine.systemctl("stop")
    machine.config.write_text(f"{CONFIG}no_such_key = 1\n")
    assert machine.attempt("systemctl", "start", UNIT).returncode != 0
    assert (machine.show("SubState"), machine.show("ExecMainStatus")) == ("failed", "78")
