"""What an init system expects: orphans, ports, and surroundings that are not a developer's."""

import fcntl
import os
import pty
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.server import alive, wait_until
from tests.support.streams import Stream, assert_answers

DAEMONS = """
if role == "shard":
    import subprocess
    subprocess.run(["sh", "-c", "trap '' TERM; setsid sleep 600 & (sleep 0.1 &) ; exit"])
"""
ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*\w")


def sleepers(server):
    return [process for process in server.processes() if process.arguments == ["sleep", "600"]]


def can_unshare(*flags):
    if not shutil.which("unshare"):
        return False
    return subprocess.run(["unshare", *flags, "true"], capture_output=True, check=False).returncode == 0


def holders_of(server, path):
    """The pids of the server's processes that have this file open."""
    pids = []
    for process in server.processes():
        with suppress(psutil.Error):
            if str(path) in [file.path for file in process.open_files()]:
                pids.append(process.pid)
    return pids


def listening_ports(server):
    ports = set()
    for process in server.processes():
        ports |= {each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    return ports


def test_nothing_outlives_a_killed_launcher_and_the_next_start_works(launch, tmp_path, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    env = {"TMPDIR": str(temporary)}
    with (tmp_path / "inherited").open("w") as inherited:
        settings = {"supervisor.spares": 1}
        server = launch(settings, fault=DAEMONS, env=env, forked=False, pass_fds=[inherited.fileno()])
    (spare,) = server.wait_spares()
    assert holders_of(server, inherited.name) == [server.process.pid]

    shards_keeper = psutil.Process(server.shard()["pid"]).parent()
    (daemon,) = [process for process in sleepers(server) if process.parent() == shards_keeper]
    server.kill_shard()
    server.wait_restarts(1)
    assert server.shard()["pid"] == spare
    assert not alive(daemon.pid), "a dead shard's descendants go with it"

    ports = {f"server.{name}": server.status()[name] for name in ("http_port", "grpc_port")}
    assert sleepers(server)
    for process in server.processes():
        if process.pid != server.process.pid:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # keepers too
    server.process.kill()
    wait_until(lambda: not server.processes(), "every process to end", timeout=10)

    successor = launch(ports, env=env)
    assert_answers(successor)
    successor.process.terminate()
    assert successor.wait_exit() == 0
    assert list(temporary.glob("shardkeeper*")) == []


def test_a_killed_keeper_takes_its_shard_along_and_both_are_replaced(launch):
    server = launch()
    shard = psutil.Process(server.shard()["pid"])
    shard.parent().kill()
    server.wait_restarts(1)
    (incident,) = server.incidents()
    assert incident["cause"] == "killed"
    assert "keeper" in incident["evidence"][0]
    wait_until(lambda: not shard.is_running() and not server.zombies())


@pytest.mark.skipif(not can_unshare("-rpf", "--mount-proc"), reason="needs pid namespaces")
def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(launch):
    strays = 'for i in 1 2 3; do (sleep 600 &); done; exec "$@"'
    prefix = ["unshare", "-rpf", "--mount-proc", "--kill-child", "sh", "-c", strays, "-"]
    server = launch(prefix=prefix, forked=False)
    assert server.status()["launcher_pid"] == 1
    orphans = sleepers(server)
    assert len(orphans) == 3
    for orphan in orphans:
        orphan.kill()
    wait_until(lambda: not any(orphan.is_running() for orphan in orphans), "the zombies to be reaped")
    (launcher,) = psutil.Process(server.process.pid).children()
    launcher.terminate()
    assert server.wait_exit() == 0


def test_a_flood_of_output_and_a_log_that_nobody_reads_stop_nothing(launch):
    fault = """
    @around("shard.engine.loop:EngineLoop._handle_command")
    def flood(obey, *arguments):
        if triggered():
            sys.stdout.buffer.write(b"\\xff\\x1b[2J" + b"x" * 10_000_000 + b"\\n" + (b"y" * 999 + b"\\n") * 30_000)
            sys.stdout.buffer.write(b"\\xff" + b"x" * 10_000_000)
            sys.stdout.flush()
            os._exit(1)
        obey(*arguments)
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as log:
        server = launch(fault=fault, wait=False, stderr=write_end)
        server.log_path.write_bytes(log.readline())  # for its ports; the rest is never read
        os.close(write_end)
        server.wait_healthy()
        launcher = psutil.Process(server.process.pid)
        memory_before = launcher.memory_info().rss
        server.trigger()
        assert_answers(server)
        last_line = server.incidents()[0]["log_tail"][-1]
        assert last_line.startswith("\\xffx")
        assert last_line.endswith(" [and 9,998,001 more bytes]")
        assert launcher.memory_info().rss - memory_before < 15e6
        server.process.terminate()
        assert server.wait_exit() == 0


def test_a_taken_port_is_refused_before_anything_starts_and_two_servers_coexist(launch):
    first = launch(wait=False)
    second = launch(wait=False)
    status = first.wait_ready().status()
    for name in ("http_port", "grpc_port"):
        refused = launch({f"server.{name}": status[name]}, wait=False)
        assert refused.wait_exit() == 75
        (event,) = refused.events()
        advice = f"stop whatever holds it, or change server.{name}"
        assert f"port {status[name]}: Address already in use; {advice}" in event["event"]
    assert Stream(first, "a").result() == Stream(second.wait_ready(), "a").result()

    with socket.socket() as newcomer:
        newcomer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with pytest.raises(OSError, match="in use"):
            newcomer.bind(("127.0.0.1", status["grpc_port"]))
    assert listening_ports(first) == {status["http_port"], status["grpc_port"]}


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs user and mount namespaces")
def test_in_a_bare_container(launch, tmp_path):
    """One core, a small /dev/shm, no home, a uid without a name, a decoy module, and an odd environment."""
    (tmp_path / "torch.py").write_text("raise SystemExit('shadowed')")
    setup = 'mount -t tmpfs -o size=64m none /dev/shm && exec unshare --map-user=54321 --map-group=54321 "$@" <&-'
    env = {
        "HOME": "/nonexistent",
        "TMPDIR": "/" + "x" * 200,
        "LANG": "C",
        "LC_ALL": "C",
        "ODD": "\udcff",
        "OMP_NUM_THREADS": "64",
    }
    core = str(min(os.sched_getaffinity(0)))
    prefix = ["env", "-u", "USER", "-u", "LOGNAME", "taskset", "-c", core, "unshare", "-rm", "sh", "-c", setup, "-"]
    server = launch({"shards.threads": None}, prefix=prefix, env=env, cwd=tmp_path, forked=False)
    assert_answers(server)
    assert psutil.Process(server.shard()["pid"]).num_threads() <= 4
    assert server.events("plan")[0]["threads"] == 1


class Terminal:
    def __init__(self, rows, columns):
        self._screen_end, self.program_end = pty.openpty()
        fcntl.ioctl(self.program_end, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self._seen = bytearray()

    def text(self):
        """All that has been written so far, without colours and cursor movements."""
        while select.select([self._screen_end], [], [], 0)[0]:
            self._seen += os.read(self._screen_end, 65536)
        return ESCAPE_SEQUENCE.sub("", self._seen.decode(errors="replace"))

    def close(self):
        os.close(self._screen_end)
        os.close(self.program_end)


@pytest.fixture
def terminal():
    terminal = Terminal(rows=40, columns=120)
    yield terminal
    terminal.close()


def test_a_terminal_gets_bars_a_banner_and_a_readable_incident(terminal, launch):
    fault = """
    if role == "shard":
        @around("shard_proto.child:SupervisorLink.__init__")
        def stay_in_the_phase_of_importing(connect, *arguments):
            while not (folder / "imported").exists():
                time.sleep(0.01)
            connect(*arguments)
    """
    server = launch(fault=fault, env={"TERM": "xterm-256color"}, stderr=terminal.program_end, wait=False)
    wait_until(lambda: "importing  ━" in terminal.text(), "a bar")
    server.trigger("imported")
    example = wait_until(lambda: re.search(r"curl (http://127.0.0.1:\d+)/", terminal.text()), "the banner")

    url = f"{example[1]}/status"
    (shard,) = wait_until(lambda: server.http.get(url).json()["replicas"][0]["shards"], "the shard's pid")
    os.kill(shard["pid"], signal.SIGSEGV)
    wait_until(lambda: "│ action      restarted" in terminal.text(), "the incident")
    assert "[replica 0 rank 0] was killed by SIGSEGV\r\n  │ cause       segfault, in phase serving" in terminal.text()


@pytest.fixture
def memory_cgroup():
    """A cgroup of the test's own, below the one that it runs in."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)  # by controller; version 2 has one line, without any
    if "memory" in paths:
        own = Path("/sys/fs/cgroup/memory" + paths["memory"])
        limit_file = "memory.limit_in_bytes"
    else:
        own = Path("/sys/fs/cgroup" + paths[""])
        limit_file = "memory.max"
    folder = own / f"shardkeeper-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        has_swap = len(Path("/proc/swaps").read_text().splitlines()) > 1
        if has_swap or not (folder / limit_file).exists():
            pytest.skip("needs a delegated memory controller and no swap")
        (folder / limit_file).write_text("900001792")
        yield folder
    finally:
        folder.rmdir()


def test_a_kill_for_memory_is_told_from_any_other(memory_cgroup, launch):
    fault = """
    @around("shard.engine.loop:EngineLoop._handle_command")
    def leak(obey, *arguments):
        hoard = triggered() and b"x" * (2 << 30)
        obey(*arguments)
    """
    prefix = ["sh", "-c", f'echo $$ > {memory_cgroup}/cgroup.procs && exec "$@"', "-"]
    server = launch(fault=fault, prefix=prefix, forked=False)
    server.trigger()
    assert_answers(server)
    server.kill_shard()
    server.wait_event("incident", 2)
    starved, killed = server.events("incident")
    assert (starved["cause"], starved["signal"]) == ("host_oom", "SIGKILL")
    assert "the cgroup's limit is 900 MB, and its peak was" in starved["evidence"][1]
    assert killed["cause"] == "killed"
