"""The real nvidia-ml-py, supervisor and monitor, on a fake driver. The shards compute on the CPU in its place."""

import json
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.gpu.driver import CUDA_BUILD, Driver
from tests.support.hardware import GIB, machine
from tests.support.server import forked_command
from tests.support.streams import GATE, Stream, assert_answers, held_stream, release

AS_IF_ON_GPUS = f"""{CUDA_BUILD}
@around("shard.runner.cuda_device:open_device")
def open_the_cpu(open_device, uuids, rank):
    import torch
    torch.cuda.set_device = lambda device: print("opened", device, "of", os.environ["CUDA_VISIBLE_DEVICES"])
    open_device(uuids, rank)
    return torch.device("cpu")
"""
ON_GPUS = {"shards.device": None, "shards.replicas": 1}


@pytest.fixture
def driver(tmp_path):
    return Driver(tmp_path)


def check(tiny, driver, *arguments):
    result = forked_command("check", "--model", tiny, "--json", *arguments, env=driver.env)
    return result.returncode, json.loads(result.stdout)


def wait_for_a_sample(server, gpu):
    """Returns the card's temperature."""
    return server.wait(lambda: server.metric("launcher_gpu_temperature_celsius", gpu=gpu), "the monitor's figures")


def test_the_inventory(tiny, driver, tmp_path):
    driver.install(
        {"tenant": 4321, "free": GIB, "mode": 3}, {"error": 15}, {"total": 0}, {"instances": 2}, {"error": 4}
    )
    _, report = check(tiny, driver, "--set", "shards.device=cpu")
    busy, lost, unified, *instances, forbidden = report["hardware"]["gpus"]
    assert report["hardware"]["driver_version"] == "580.65.06"
    assert (busy["uuid"], busy["compute_capability"], busy["compute_mode"]) == ("GPU-0", "6.1", "exclusive_process")
    assert (busy["tenants"], busy["distances"]["GPU-2"]) == ([{"pid": 4321, "memory": GIB // 4, "mps": False}], 10)
    assert (lost["error"], forbidden["error"]) == ("GPU is lost", "Insufficient Permissions")
    assert unified["memory_total"] > 0
    assert [(each["uuid"], each["memory_total"]) for each in instances] == [(f"MIG-{n}", 5 * GIB // 8) for n in (1, 2)]

    (tmp_path / "report.json").write_text(json.dumps(report))
    driver.install()
    assert check(tiny, driver, "--set", "shards.device=cpu", "--hardware", tmp_path / "report.json")[1] == report


@pytest.mark.parametrize(
    ("fault", "text", "code", "message"), [("init_error", "18", 78, "reboot"), ("hang", "", 75, "no progress")]
)
def test_a_broken_or_hanging_driver_is_refused(tiny, driver, fault, text, code, message):
    driver.install({})
    driver.write(fault, text)
    returned, report = check(tiny, driver, "--set", "supervisor.stall_timeout=2")
    assert (returned, report["ok"], report["plan"]) == (code, False, None)
    assert message in report["problems"][0]


def test_check_plans_for_another_machine(tiny, driver, tmp_path):
    driver.install()
    (tmp_path / "p40.json").write_text(json.dumps(machine("P40")))
    code, report = check(tiny, driver, "--hardware", tmp_path / "p40.json")
    expected = {
        "device": "cuda",
        "dtype": "float16",
        "attention": "sdpa",
        "tensor_parallel": 1,
        "replicas": [["GPU-0"]],
    }
    assert (code, report["ok"]) == (0, True)
    assert {key: report["plan"][key] for key in expected} == expected
    assert report["plan"]["rejected"]["flash"] == "needs compute capability 8.0, found 6.1"
    readable = forked_command("check", "--model", tiny, "--hardware", tmp_path / "p40.json").stdout
    assert "float16 weights, float32 arithmetic" in readable


def test_torchs_architectures_are_asked_for_once_and_a_build_without_the_cards_is_refused(tiny, driver, tmp_path):
    torch = tmp_path / "site/torch"
    torch.mkdir(parents=True)
    (torch / "version.py").write_text("__version__, cuda = '2.13.0+cu130', '13.0'")
    (torch / "__init__.py").write_text("class _C: _cuda_getArchFlags = lambda: 'sm_75 sm_120 compute_120'")
    driver.env |= {"PYTHONPATH": str(torch.parent), "XDG_CACHE_HOME": str(tmp_path)}
    driver.install({})
    code, report = check(tiny, driver)
    assert (code, report["hardware"]["torch_arch_list"]) == (78, ["sm_75", "sm_120", "compute_120"])
    assert "has compute capability 6.1" in report["problems"][0]
    assert "TORCH_BUILD=cu126" in report["problems"][0]
    (torch / "__init__.py").write_text("raise SystemExit('imported again')")
    assert check(tiny, driver)[1]["problems"] == report["problems"]


def test_xids_restart_or_retire_and_a_free_gpu_takes_over(launch, driver):
    driver.install({"tenant": 99}, {}, {})
    server = launch(ON_GPUS, fault=AS_IF_ON_GPUS + GATE, env=driver.env)
    assert wait_for_a_sample(server, "GPU-1") == 61
    assert server.events("opened cuda:0 of GPU-1"), "the busy one is avoided"
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    for restarts, xid, device in ((0, 63, "GPU-1"), (1, 31, "GPU-1"), (2, 48, "GPU-2")):
        driver.write("xid", f"1 {xid}")
        server.wait(lambda xid=xid: server.metric("launcher_gpu_xids_total", gpu="GPU-1", xid=str(xid)))
        server.wait_restarts(restarts)
        assert len(server.incidents()) == restarts
        assert server.shard()["device"] == device
    release(server)
    assert stream.result() == expected
    status = server.status()
    assert [each["cause"] for each in status["incidents"]] == ["gpu_fault"] * 2
    assert [(each["setting"], each["value"]) for each in status["remedies"]] == [("retired_gpu", "GPU-1")]
    devices = {each["id"]: each for each in status["devices"]}
    assert {name: each["state"] for name, each in devices.items()} == {"GPU-1": "retired", "GPU-2": "in_use"}
    assert devices["GPU-1"]["detail"] == "Xid 48 (an uncorrectable ECC error)"
    assert devices["GPU-1"]["temperature"] == 61

    driver.install({"tenant": 99}, {}, {"error": 15})
    assert server.wait_exit() == 75
    assert "GPU-2 is retired after Xid 79 (it fell off the bus), and no other is free" in server.events()[-1]["event"]


@pytest.mark.long
def test_nothing_has_a_drained_card_open_or_starts_on_it_whatever_a_reload_does(launch, driver, tmp_path):
    def reload(gpus):
        config.write_text(f"[shards]\ngpus = {gpus}\n")
        return forked_command("reload", "--url", server.url)

    def opened():
        files = []
        for process in server.processes():
            with suppress(psutil.Error):
                files += process.open_files()
        return {file.path.partition("opened-")[2] for file in files} - {""}

    def devices():
        return {each["id"]: (each["state"], each["temperature"]) for each in server.status()["devices"]}

    driver.install({}, {}, {})
    config = tmp_path / "config.toml"
    config.write_text("[shards]\ngpus = [0, 1]\n")
    server = launch({"shards.device": None}, arguments=[config], fault=AS_IF_ON_GPUS, env=driver.env)
    wait_for_a_sample(server, "GPU-0")
    assert opened() == {"GPU-0", "GPU-1"}
    assert forked_command("drain", 0, "--url", server.url).returncode == 0
    assert "GPU-0" not in opened()
    assert devices() == {"GPU-0": ("drained", None), "GPU-1": ("in_use", 61)}

    assert "put GPU-0 back into service with `launcher resume 0`" in reload([0]).stderr
    assert reload([1, 0]).returncode == 0
    assert [each["state"] for each in server.status()["replicas"]] == ["ready", "drained"]
    server.wait(lambda: opened() == {"GPU-1"})

    driver.install({"error": 15}, {}, {})  # as during a reset, which must not retire it
    assert_answers(server)
    driver.install({}, {}, {})
    assert len(server.events("opened cuda:0 of GPU-0")) == 1
    assert forked_command("resume", 1, "--url", server.url).returncode == 0
    server.wait(lambda: devices() == {"GPU-0": ("in_use", 61), "GPU-1": ("in_use", 61)})
    assert server.incidents() == []


def test_on_a_shared_gpu_stalls_name_the_tenants_oom_shrinks_the_cache_and_a_hung_driver_stops_nothing(launch, driver):
    fault = """
@around("shard.engine.loop:EngineLoop._handle_command")
def misbehave(obey, *arguments):
    if triggered("hang"):
        hang_beside_a_ticking_thread()
    if triggered("oom"):
        raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")
    print("scale", callers_variable("assignment").cache_scale)
    obey(*arguments)
"""
    driver.install({"tenant": 4321, "total": 2 * GIB, "free": 2 * GIB - GIB // 4})
    server = launch({**ON_GPUS, "supervisor.stall_timeout": 2}, fault=AS_IF_ON_GPUS + fault, env=driver.env)
    wait_for_a_sample(server, "GPU-0")
    for trigger in ("hang", "oom"):
        server.trigger(trigger)
        assert_answers(server)
    stalled, starved = server.incidents()
    assert "GPU-0: compute mode default, MPS off" in stalled["evidence"][-1]
    assert stalled["evidence"][-1].endswith("4321 (268 MB)")
    assert (starved["cause"], starved["action"]) == ("gpu_oom", "restarted with cache_scale = 0.8")
    server.wait_event("scale 0.8")

    driver.write("hang", "")
    assert server.wait_event("incident", 3)["process"] == "monitor"
    assert server.get("/health").status_code == 200
    assert_answers(server)


def test_a_link_that_hangs_or_corrupts_is_retried_without_p2p_then_without_shared_memory(launch, driver):
    fault = """
@around("torch.distributed:all_reduce")
def broken_link(all_reduce, tensor, *rest, **options):
    if "NCCL_P2P_DISABLE" not in os.environ:
        hang_holding_the_gil()
    all_reduce(tensor, *rest)
    if "NCCL_SHM_DISABLE" not in os.environ:
        tensor[5] += 1
"""
    driver.install(*[{"total": 2 * GIB, "free": 2 * GIB}] * 4)
    settings = {**ON_GPUS, "shards.tensor_parallel": 2, "supervisor.startup_stall_timeout": 3}
    server = launch(settings, fault=AS_IF_ON_GPUS + fault, env=driver.env)
    assert server.incidents("cause", "phase", "action") == [
        ("stalled", "connecting", "restarted with NCCL_P2P_DISABLE = 1"),
        ("collective_failed", "connecting", "restarted with NCCL_SHM_DISABLE = 1"),
    ]
    assert server.events("opened cuda:1 of GPU-0,GPU-2"), "the closest pair, each rank seeing both"
    assert_answers(server)
    server.kill_shard(signal.SIGKILL, rank=1)
    server.wait_restarts(3)


def test_a_worker_is_pinned_by_uuid_and_its_stall_names_the_other_tenants(launch, driver, tmp_path):
    driver.install({}, {"tenant": 4242})
    works_until_told = "until [ -e stall ]; do echo step $((step += 1)); sleep 0.1; done"
    script = f"{works_until_told}; echo $CUDA_VISIBLE_DEVICES; exec sleep 1000"
    file = tmp_path / "c.toml"
    file.write_text(f'[[worker]]\nname = "w"\ncommand = ["sh", "-c", "{script}"]\ngpus = [1]\nready_log = "up"')
    server = launch({"supervisor.startup_stall_timeout": 3}, model=None, arguments=[file], env=driver.env, wait=False)
    wait_for_a_sample(server, "GPU-1")
    (tmp_path / "stall").touch()
    incident = server.wait_event("incident")
    assert (incident["worker"], incident["log_tail"][-1]) == ("w", "GPU-1")
    assert "4242" in incident["evidence"][-1]
