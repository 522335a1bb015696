"""Faults before the first token, and the remedies for them."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.kernels.test_backends import ISAS
from tests.support.server import command
from tests.support.streams import Stream

needs_simd = pytest.mark.skipif(len(ISAS) < 2 or "avx2" not in ISAS, reason="needs an x86 CPU with AVX2")
IN_KERNEL = """
@around("shard_kernels.cpu.backend:_Step.__init__")
def in_kernel(original, *arguments):
    if {condition}:
        crash(signal.{name})
    original(*arguments)
"""


def test_a_bad_config_gets_one_message_and_no_traceback(tmp_path):
    (tmp_path / "c.toml").write_text('[model]\nid = "a/b"\n[shards]\nreplica = 2\n')
    result = command("run", tmp_path / "c.toml")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 78
    assert "line 4: unknown key shards.replica; did you mean shards.replicas?" in line
    assert command("run", "--set", "nonsense").returncode == 2
    assert command("run", "--model", tmp_path / "absent", "--set", "server.http_port=0").returncode == 78


@pytest.mark.parametrize("arguments", [["status", "--url"], ["generate", "hi", "--address"], ["bench", "--url"]])
def test_commands_say_when_no_server_answers(arguments):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = command(*arguments, address := f"127.0.0.1:{reserved.getsockname()[1]}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, address in line) == (75, True)


def test_before_it_is_ready_the_server_is_alive_names_its_phase_and_asks_for_a_retry(launch):
    fault = """
    @around("shard.models.mapped_files:WeightFiles.read_in")
    def stuck_near_the_end(read, *arguments):
        if progress().fraction > 0.5 and once():
            hang_holding_the_gil()
        read(*arguments)
    """
    server = launch(fault=fault, wait=False)
    server.wait(lambda: re.fullmatch(r"replica 0 rank 0: loading [5-9]\d%", server.get("/health").json()["detail"]))
    refused = server.post("/v1/completions", prompt="a")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert (server.get("/livez").status_code, server.get("/health").status_code) == (200, 503)
    server.kill_shard()
    (incident,) = server.wait_ready().status()["incidents"]
    assert (incident["cause"], incident["phase"]) == ("killed", "loading")


def test_a_hang_on_import_is_found_although_a_side_thread_ticks(launch):
    fault = "if role == 'shard' and once(): on_import('torch')(hang_beside_a_ticking_thread)"
    server = launch({"supervisor.startup_stall_timeout": 4}, fault=fault)
    (incident,) = server.status()["incidents"]
    assert (incident["cause"], incident["phase"], incident["log_tail"][-1]) == ("stalled", "importing", "still alive")
    assert "in hang_beside_a_ticking_thread" in incident["stack"]
    assert "main thread sleeping" in incident["evidence"][0]


@needs_simd
def test_sigill_on_import_lowers_the_instruction_set_of_torch_and_of_the_kernels(launch):
    fault = """
    if role == "shard" and os.environ["ATEN_CPU_CAPABILITY"] != "default":
        on_import("torch")(lambda: crash(signal.SIGILL))
    """
    server = launch(fault=fault, env={"ATEN_CPU_CAPABILITY": "avx512"})
    status = server.status()
    incident = status["incidents"][-1]
    assert (incident["cause"], incident["signal"], incident["phase"]) == ("illegal_instruction", "SIGILL", "importing")
    assert incident["action"] == "restarted with shards.cpu_isa = baseline"
    assert "shard/main.py" in incident["stack"]
    assert "avx2" in incident["evidence"][-1]
    assert "virtual machine" in incident["advice"]
    assert [(each["setting"], each["value"]) for each in status["remedies"]] == [("shards.cpu_isa", "baseline")]
    assert (server.shard()["cpu_isa"], server.metric("launcher_remedy", value="baseline")) == ("baseline", 1)
    assert Stream(server, "a").result().usage == (1, 60)


@pytest.mark.skipif("avx512" in ISAS or "avx2" not in ISAS, reason="needs an x86 CPU without AVX-512")
def test_a_real_illegal_instruction_in_torch_is_cured(launch):
    server = launch(env={"ATEN_CPU_CAPABILITY": "avx512"})
    assert {each["cause"] for each in server.status()["incidents"]} == {"illegal_instruction"}
    assert Stream(server, "a").result().usage == (1, 60)


@pytest.mark.parametrize("settings", [{}, {"shards.cpu_isa": ISAS[0]}])
def test_sigill_that_nothing_cures_does_not_loop_and_a_forced_choice_is_not_overridden(launch, settings):
    server = launch(settings, fault="if role == 'shard': on_import('torch')(lambda: crash(signal.SIGILL))", wait=False)
    assert server.wait_exit() == 78
    tried = [each for each in server.events("incident") if each["process"] == "shard"]
    assert len(tried) == (1 if settings else len(ISAS))
    assert "SIGILL; gave up: a restart cannot help" in server.events()[-1]["event"]


@needs_simd
def test_only_a_second_sigill_in_service_lowers_the_instruction_set_and_stale_spares_are_replaced(launch):
    server = launch({"supervisor.spares": 1})
    server.kill_shard(signal.SIGILL)
    server.wait_restarts(1)
    assert (server.shard()["cpu_isa"], server.status()["remedies"]) == (ISAS[0], [])
    (spare,) = server.wait_spares()
    server.kill_shard(signal.SIGILL)
    server.wait_restarts(2)
    assert server.shard()["cpu_isa"] == ISAS[1]
    assert server.shard()["pid"] != spare


def test_a_back_end_that_crashes_or_computes_wrongly_gives_way(launch):
    fault = IN_KERNEL.format(condition=True, name="SIGSEGV") + (
        "around('shard_kernels.sdpa:scaled_dot_product_attention')(lambda attend, *a, **k: attend(*a, **k) * 2)"
    )
    server = launch(fault=fault)
    assert [(each["cause"], each["action"]) for each in server.status()["incidents"]] == [
        ("segfault", "restarted with shards.attention = sdpa"),
        ("self_test_failed", "restarted with shards.attention = reference"),
    ]
    assert server.shard()["attention"] == "reference"
    assert Stream(server, "a").result().usage == (1, 60)


def test_when_every_start_fails_it_backs_off_then_exits_75_with_the_cause_last(launch, tmp_path):
    fault = IN_KERNEL.format(condition=True, name="SIGABRT") + (
        "if role == 'other': Hook('launcher.cli.run', after=lambda m: setattr(m, '_TERMINATION_LOG', folder / 'last'))"
    )
    server = launch({"shards.attention": "cpu", "supervisor.max_restarts": 2}, fault=fault, wait=False)
    server.trigger("last")
    assert server.wait_exit() == 75
    actions = [each["action"] for each in server.events("incident")]
    assert actions == ["restarted", "restarted after 0.25 s", "gave up: failure 3 in a row"]
    assert server.events()[-1]["event"].startswith("replica 0 rank 0 was killed by SIGABRT; gave up")
    assert (server.folder / "last").read_text() == server.events()[-1]["event"]


def test_a_shard_that_dies_just_after_ready_uses_up_the_restarts_too(launch):
    fault = "around('shard.engine.loop:Service.serve')(lambda *_: (time.sleep(0.2), os._exit(0)))"
    server = launch({"supervisor.max_restarts": 1}, fault=fault, wait=False)
    assert server.wait_exit() == 75
    assert len(server.events("replica ready")) == 2


def test_a_package_upgraded_under_the_launcher_is_noticed(launch):
    fault = "if role == 'shard': Hook('shard_proto', after=lambda module: setattr(module, 'VERSION', '9.9'))"
    server = launch(fault=fault, wait=False)
    assert server.wait_exit() == 75
    assert "version 9.9 is installed" in server.events()[-1]["event"]


@pytest.fixture
def memory_cgroup():
    """A cgroup of the test's own, below the one that it runs in."""
    lines = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = Path("/sys/fs/cgroup/memory" + lines["memory"] if "memory" in lines else "/sys/fs/cgroup" + lines[""])
    folder = own / f"shardkeeper-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        limit = folder / ("memory.limit_in_bytes" if "memory" in lines else "memory.max")
        if not limit.exists() or len(Path("/proc/swaps").read_text().splitlines()) > 1:
            pytest.skip("needs a delegated memory controller and no swap")
        limit.write_text("900001792")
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
    server = launch(fault=fault, prefix=["sh", "-c", f'echo $$ > {memory_cgroup}/cgroup.procs && exec "$@"', "-"])
    server.trigger()
    assert Stream(server, "a").result().usage == (1, 60)
    server.kill_shard()
    server.wait_restarts(2)
    starved, killed = server.status()["incidents"]
    assert (starved["cause"], starved["signal"], killed["cause"]) == ("host_oom", "SIGKILL", "killed")
    assert "the cgroup's limit is 900 MB, and its peak was" in starved["evidence"][1]
