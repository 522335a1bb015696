"""Faults before the first token, and the remedies for them."""

import re
import signal
import socket

import pytest

from tests.support.hardware import ISAS
from tests.support.server import command, forked_command
from tests.support.streams import assert_answers

needs_simd = pytest.mark.skipif(len(ISAS) < 2 or "avx2" not in ISAS, reason="needs an x86 CPU with AVX2")
CRASH_IN_A_KERNEL = """
@around("shard_kernels.cpu.mixers:CpuMetadata.__init__")
def in_kernel(*_):
    crash(signal.{name})
"""


def test_a_bad_config_gets_one_message_and_no_traceback(tmp_path):
    (tmp_path / "c.toml").write_text('[model]\nid = "a/b"\n[shards]\nreplica = 2\n')
    result = command("run", tmp_path / "c.toml")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 78
    assert "line 4: unknown key shards.replica; did you mean shards.replicas?" in line
    assert forked_command("run", "--set", "nonsense").returncode == 2
    assert forked_command("run", "--model", tmp_path / "absent", "--set", "server.http_port=0").returncode == 78


def test_the_last_message_of_a_failure_is_left_for_kubernetes(launch):
    fault = """
    Hook("launcher.cli.run", after=lambda module: setattr(module, "_TERMINATION_LOG", folder / "last"))
    (folder / "last").touch()
    """
    server = launch({"supervisor.max_restarts": "many"}, fault=fault, forked=False, wait=False)
    assert server.wait_exit() == 78
    assert (server.folder / "last").read_text() == server.events()[-1]["event"]


@pytest.mark.parametrize("arguments", [["status", "--url"], ["generate", "hi", "--address"], ["bench", "--url"]])
def test_commands_say_when_no_server_answers(arguments):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = forked_command(*arguments, address)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 75
    assert address in line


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
    assert server.get("/livez").status_code == 200
    assert server.get("/health").status_code == 503
    server.kill_shard()
    assert server.wait_ready().incidents("cause", "phase") == [("killed", "loading")]


def test_slow_imports_are_progress_and_a_hang_on_import_is_found_although_a_side_thread_ticks(launch):
    fault = """
    def import_slowly_then_hang():
        for index in range(25):
            time.sleep(0.1)
            importlib.util.find_spec(f"absent_{index}")
        hang_beside_a_ticking_thread()

    if role == "shard":
        on_import("torch")(import_slowly_then_hang)
    """
    server = launch({"supervisor.startup_stall_timeout": 2}, fault=fault, unforked=["shard"], wait=False)
    incident = server.wait_event("incident")
    assert incident.items() >= {"cause": "stalled", "phase": "importing", "action": "restarted"}.items()
    assert incident["log_tail"][-1] == "still alive"
    assert "in hang_beside_a_ticking_thread" in incident["stack"]
    assert "main thread sleeping" in incident["evidence"][0]


@needs_simd
def test_sigill_on_import_lowers_the_instruction_set_of_torch_and_of_the_kernels(launch):
    fault = """
    if role == "shard" and os.environ["ATEN_CPU_CAPABILITY"] != "default":
        on_import("torch")(lambda: crash(signal.SIGILL))
    """
    server = launch(fault=fault, env={"ATEN_CPU_CAPABILITY": "avx512"}, unforked=["shard"])
    incident = server.incidents()[-1]
    assert incident.items() >= {"cause": "illegal_instruction", "signal": "SIGILL", "phase": "importing"}.items()
    assert incident["action"] == "restarted with shards.cpu_isa = baseline"
    assert "shard/main.py" in incident["stack"]
    assert "avx2" in incident["evidence"][-1]
    assert "virtual machine" in incident["advice"]
    (remedy,) = server.status()["remedies"]
    assert (remedy["setting"], remedy["value"]) == ("shards.cpu_isa", "baseline")
    assert server.shard()["cpu_isa"] == "baseline"
    assert server.metric("launcher_remedy", value="baseline") == 1
    assert_answers(server)


@pytest.mark.skipif("avx512" in ISAS or "avx2" not in ISAS, reason="needs an x86 CPU without AVX-512")
def test_a_real_illegal_instruction_in_torch_is_cured(launch):
    server = launch(env={"ATEN_CPU_CAPABILITY": "avx512"}, unforked=["shard"])
    assert set(server.incidents("cause")) == {("illegal_instruction",)}
    assert_answers(server)


@pytest.mark.parametrize(
    ("settings", "tries"), [({}, len(ISAS)), ({"shards.cpu_isa": ISAS[0]}, 1)], ids=["auto", "forced"]
)
def test_sigill_that_nothing_cures_does_not_loop_and_a_forced_choice_is_not_overridden(launch, settings, tries):
    fault = "if role == 'shard': on_import('torch')(lambda: crash(signal.SIGILL))"
    server = launch(settings, fault=fault, unforked=["shard"], wait=False)
    assert server.wait_exit() == 78
    assert len([each for each in server.events("incident") if each["process"] == "shard"]) == tries
    assert "SIGILL; gave up: a restart cannot help" in server.events()[-1]["event"]


@needs_simd
def test_a_second_sigill_in_service_lowers_the_instruction_set(launch):
    server = launch()
    for count in (1, 2):
        server.kill_shard(signal.SIGILL)
        server.wait_restarts(count)
    assert server.shard()["cpu_isa"] == ISAS[1]


def test_a_back_end_that_crashes_or_computes_wrongly_gives_way(launch):
    wrong_sdpa = """
@around("shard_kernels.sdpa:scaled_dot_product_attention")
def doubled(attend, *arguments, **options):
    return attend(*arguments, **options) * 2
"""
    server = launch(fault=CRASH_IN_A_KERNEL.format(name="SIGSEGV") + wrong_sdpa)
    assert server.incidents("cause", "action") == [
        ("segfault", "restarted with shards.attention = sdpa"),
        ("self_test_failed", "restarted with shards.attention = reference"),
    ]
    assert server.shard()["attention"] == "reference"
    assert_answers(server)


def test_when_every_start_fails_it_backs_off_then_exits_75_with_the_cause_last(launch):
    settings = {"shards.attention": "cpu", "supervisor.max_restarts": 2}
    server = launch(settings, fault=CRASH_IN_A_KERNEL.format(name="SIGABRT"), wait=False)
    assert server.wait_exit() == 75
    actions = [each["action"] for each in server.events("incident")]
    assert actions == ["restarted", "restarted after 0.25 s", "gave up: failure 3 in a row"]
    assert server.events()[-1]["event"].startswith("replica 0 rank 0 was killed by SIGABRT; gave up")


def test_a_package_upgraded_under_the_launcher_is_noticed(launch):
    fault = "if role == 'shard': Hook('shard_proto', after=lambda module: setattr(module, 'VERSION', '9.9'))"
    server = launch(fault=fault, unforked=["shard"], wait=False)
    assert server.wait_exit() == 75
    assert "version 9.9 is installed" in server.events()[-1]["event"]
