"""What an init system expects: signals, orphans, ports, and surroundings that are not a developer's."""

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

import psutil
import pytest

from tests.support.server import LAUNCHER, alive, wait_until
from tests.support.streams import GATE, Stream, held_stream, release

DAEMONS = """
if role == "shard":
    import subprocess
    subprocess.run(["sh", "-c", "trap '' TERM; setsid sleep 600 & (sleep 0.1 &) ; exit"])
"""


def sleepers(server):
    found = []
    for process in server.processes():
        with suppress(psutil.Error):
            found += [process] * (process.cmdline() == ["sleep", "600"])
    return found


def can_unshare(*flags):
    return (
        shutil.which("unshare")
        and not subprocess.run(["unshare", *flags, "true"], capture_output=True, check=False).returncode
    )


def test_nothing_outlives_a_killed_launcher_and_the_next_start_works(launch, tmp_path_factory):
    env = {"TMPDIR": str(tmp_path_factory.mktemp("t"))}
    server = launch(fault=DAEMONS, env=env)
    (first,) = sleepers(server)
    server.kill_shard()
    server.wait_restarts(1)
    assert not alive(first.pid), "a dead shard's descendants go with it"
    ports = {f"server.{name}": server.status()[name] for name in ("http_port", "grpc_port")}
    assert len(sleepers(server)) == 1
    for process in server.processes():
        if process.pid != server.process.pid:
            process.suspend()  # keepers too
    server.process.kill()
    wait_until(lambda: not server.processes(), timeout=2)
    successor = launch(ports, env=env)
    assert Stream(successor, "a").result().usage == (1, 60)
    successor.process.terminate()
    assert successor.wait_exit() == 0
    assert [name for name in os.listdir(env["TMPDIR"]) if name.startswith("shardkeeper")] == []


def test_a_killed_keeper_takes_its_shard_along_and_both_are_replaced(launch):
    server = launch()
    shard = psutil.Process(server.shard()["pid"])
    shard.parent().kill()
    server.wait_restarts(1)
    (incident,) = server.status()["incidents"]
    assert (incident["cause"], "keeper" in incident["evidence"][0]) == ("killed", True)
    wait_until(lambda: not shard.is_running() and not server.zombies())


@pytest.mark.skipif(not can_unshare("-rpf", "--mount-proc"), reason="needs pid namespaces")
def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(launch):
    strays = 'for i in 1 2 3; do (sleep 600 &); done; exec "$@"'
    server = launch(prefix=["unshare", "-rpf", "--mount-proc", "--kill-child", "sh", "-c", strays, "-"])
    assert server.status()["launcher_pid"] == 1
    orphans = sleepers(server)
    assert len(orphans) == 3
    for orphan in orphans:
        orphan.kill()
    wait_until(lambda: not any(orphan.is_running() for orphan in orphans), "the zombies to be reaped")
    psutil.Process(server.process.pid).children()[0].terminate()
    assert server.wait_exit() == 0


@pytest.mark.parametrize(
    "way", ["SIGTERM to the pid", "SIGINT to the group", "SIGTERM to every process", "SIGINT to every process"]
)
def test_a_drain_lets_streams_finish(launch, way):
    server = launch(fault=GATE)
    expected = Stream(server, "a", "http").result()
    stream, shard = held_stream(server, "a", "http"), server.shard()["pid"]
    if "group" in way:
        os.killpg(server.process.pid, signal.SIGINT)
    for process in server.processes() if "every" in way else [server.process] * ("pid" in way):
        process.send_signal(signal.Signals[way.split()[0]])
    server.wait(lambda: server.get("/health").status_code == 503)
    assert (server.status()["state"], server.post("/v1/completions", prompt="a").status_code) == ("draining", 503)
    assert alive(shard)
    if "pid" in way:
        server.kill_shard()  # even now
        server.wait_restarts(1)
    release(server)
    assert stream.result() == expected
    assert server.wait_exit() == 0
    assert (server.processes(), len(server.events("incident"))) == ([], "pid" in way)


def test_a_drain_delay_keeps_accepting_and_a_second_signal_forces(launch):
    server = launch({"supervisor.drain_delay": 600}, fault=GATE)
    server.process.terminate()
    server.wait(lambda: server.get("/health").status_code == 503)
    assert Stream(server, "a", max_tokens=500).result().usage == (1, 500)
    stream = held_stream(server, "a")
    server.process.terminate()
    assert stream.result().error == "UNAVAILABLE: the server was stopped"
    assert server.wait_exit() == 0


def test_a_drain_ends_at_its_deadline_although_the_shard_is_stopped(launch):
    server = launch({"supervisor.drain_timeout": 0.5}, fault=GATE)
    stream = held_stream(server, "a", "http")
    server.kill_shard(signal.SIGSTOP)
    server.process.terminate()
    assert "supervisor.drain_timeout (0.5 s) has passed" in stream.result().error
    assert (server.wait_exit(), server.processes()) == (0, [])


@pytest.mark.parametrize("where", ["on_import('torch')", "around('shard.models.mapped_files:WeightFiles.read_in')"])
def test_sigterm_during_a_start_that_hangs_stops_cleanly(launch, where):
    server = launch(fault=f"{where}(lambda *_: (print('stuck'), hang_holding_the_gil()))", wait=False)
    server.wait_event("stuck")
    server.process.terminate()
    assert (server.wait_exit(), server.processes(), server.events("incident")) == (0, [], [])


def test_sigterm_while_the_launcher_is_still_importing_stops_cleanly(launch):
    server = launch(fault="if role == 'other': on_import('pydantic')(lambda: crash(signal.SIGTERM))", wait=False)
    assert server.wait_exit() == 0


def test_a_process_that_cannot_be_killed_is_reported_not_awaited(launch):
    """To its supervisor, a process that a debugger holds is like one stuck in the kernel: it is never reaped."""
    import ctypes

    server = launch()
    pid, libc = server.shard()["pid"], ctypes.CDLL(None)
    if libc.ptrace(0x4206, pid, None, ctypes.c_void_p(0x40)):  # PTRACE_SEIZE, PTRACE_O_TRACEEXIT
        pytest.skip("ptrace is not allowed")
    try:
        server.process.terminate()
        assert server.wait_exit() == 0
        assert [each["pid"] for each in server.events() if each["event"].startswith("cannot be killed")] == [pid]
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(pid, 0x40000000)[1]):  # __WALL
            libc.ptrace(7, pid, None, None)  # PTRACE_CONT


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
    server = launch(fault=fault, wait=False, stderr=subprocess.PIPE)
    server.log_path.write_bytes(server.process.stderr.readline())  # for its ports; the rest is never read
    server.wait_healthy()
    before = psutil.Process(server.process.pid).memory_info().rss
    server.trigger()
    assert Stream(server, "a").result().usage == (1, 60)
    last = server.status()["incidents"][0]["log_tail"][-1]
    assert (last[:5], last[-27:]) == ("\\xffx", " [and 9,998,001 more bytes]")
    assert psutil.Process(server.process.pid).memory_info().rss - before < 15e6
    server.process.terminate()
    assert server.wait_exit() == 0


def test_a_taken_port_is_refused_before_anything_starts_and_two_servers_coexist(launch):
    first, second = launch(wait=False), launch(wait=False)
    status = first.wait_ready().status()
    for name in ("http_port", "grpc_port"):
        refused = launch({f"server.{name}": status[name]}, wait=False)
        assert refused.wait_exit() == 75
        (event,) = refused.events()
        assert (
            f"port {status[name]}: Address already in use; stop whatever holds it, or change server.{name}"
            in event["event"]
        )
    assert Stream(first, "a").result() == Stream(second.wait_ready(), "a").result()
    with socket.socket() as intruder, pytest.raises(OSError, match="in use"):
        intruder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        intruder.bind(("127.0.0.1", status["grpc_port"]))
    listening = {
        each.laddr.port
        for process in first.processes()
        for each in process.net_connections()
        if each.status == "LISTEN"
    }
    assert listening == {status["http_port"], status["grpc_port"]}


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
    server = launch({"shards.threads": None}, prefix=prefix, env=env, cwd=tmp_path)
    assert Stream(server, "a").result().usage == (1, 60)
    assert psutil.Process(server.shard()["pid"]).num_threads() <= 4
    assert server.events("plan")[0]["threads"] == 1


def test_a_terminal_gets_bars_a_banner_and_a_readable_incident(tiny):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    arguments = ["run", "--model", tiny, "--set", "server.http_port=0", "--set", "shards.device=cpu"]
    process = subprocess.Popen([*LAUNCHER, *arguments], stderr=theirs, env={**os.environ, "TERM": "xterm-256color"})
    seen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.05)[0]:
            seen.extend(os.read(ours, 65536))
        return text in re.sub(r"\x1b\[[0-9;?]*\w", "", seen.decode(errors="replace"))

    try:
        wait_until(lambda: shows("curl http://127.0.0.1:"))
        assert shows("importing  ━")
        shards = []
        for each in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                shards += [each] * (each.cmdline()[1::3] == ["-P", "shard.main:main"])
        min(shards, key=lambda each: each.create_time()).send_signal(signal.SIGSEGV)
        wait_until(lambda: shows("│ action      restarted"))
        assert shows("[replica 0 rank 0] was killed by SIGSEGV\r\n  │ cause       segfault, in phase serving")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
