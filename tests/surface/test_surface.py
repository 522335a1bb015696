"""What a release offered, every later one offers."""

import json
import os
import re
import signal
import socket
import sys
import tomllib
from pathlib import Path

import pytest

import launcher
from launcher.config import load_config
from tests.support import hardware
from tests.support.server import command
from tests.surface import facts

EVERY_KEY = Path(__file__).with_name("every_key.toml")
WRITTEN = tomllib.loads(EVERY_KEY.read_text())
SETTINGS = {
    f"{section}.{key}": value
    for section, table in WRITTEN.items()
    if section != "worker"
    for key, value in table.items()
}


def test_no_fact_of_a_release_has_gone_and_a_requested_stop_exits_with_0(launch, tiny):
    server = launch({"model.served_name": "tiny"})
    current = facts.without_a_server() | facts.of_a_server(server, tiny)
    released = facts.RELEASED.read_text().splitlines()
    assert len(released) > 900
    assert [fact for fact in released if fact not in current] == []
    server.process.send_signal(signal.SIGTERM)
    assert server.wait_exit() == 0


def test_the_exit_codes_of_a_failed_start(tiny, tmp_path):
    assert command("run", "--no-such-flag").returncode == 2
    assert command("run", tmp_path / "absent.toml").returncode == 78
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert command("run", "--model", tiny, "--port", taken.getsockname()[1]).returncode == 75


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("source", ["file", "flags", "environment"])
def test_every_key_is_read_from_every_source(source):
    flags = [(name, as_text(value), "--set") for name, value in SETTINGS.items()]
    variables = {f"LAUNCHER_{name.upper().replace('.', '__')}": as_text(value) for name, value in SETTINGS.items()}
    arguments = {"file": (EVERY_KEY, [], {}), "flags": (None, flags, {}), "environment": (None, [], variables)}
    config = load_config(*arguments[source])
    for name, written in SETTINGS.items():
        section, key = name.split(".")
        assert as_text(getattr(getattr(config, section), key)) in (as_text(written), f"{written}.0"), name


def test_a_worker_table_is_read():
    (worker,) = load_config(EVERY_KEY, [], {}).worker
    (written,) = WRITTEN["worker"]
    assert {key: getattr(worker, key) for key in written} == written


def test_a_released_config_gets_the_same_plan(tiny, tmp_path):
    machine = tmp_path / "machine.json"
    template = tmp_path / "template.jinja"
    machine.write_text(json.dumps(hardware.machine(*["A100"] * 5)))
    template.write_text("{{ messages[0].content }}")
    files = ["--model", tiny, f"--set=model.chat_template={template}"]
    report = json.loads(command("check", EVERY_KEY, *files, "--hardware", machine, "--json").stdout)
    expected = {
        "model": "chat",
        "device": "cuda",
        "dtype": "float16",
        "quantize": "int8",
        "replicas": [["GPU-0", "GPU-1"], ["GPU-2", "GPU-3"]],
        "attention": "sdpa",
        "fallbacks": [],
        "cpu_isa": "baseline",
        "threads": 5,
        "max_context": 1000,
        "cache_tokens": 4096,
        "max_batch_size": 7,
        "max_step_tokens": 99,
    }
    assert report["problems"] == []
    assert {key: report["plan"][key] for key in expected} == expected
    assert report["worker_gpus"] == {"speech": ["GPU-4"]}


def test_a_released_launcher_still_finds_its_keeper_after_an_upgrade(tmp_path):
    """It runs whatever file now lies at the path that it knew, with the arguments and the socket that it knew."""
    keeper = Path(launcher.__file__).parent / "supervisor/keeper.py"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        arguments = [sys.executable, "-I", "-S", keeper, "--foreign", tmp_path, "sh", "-c", "touch here; exit 3"]
        pid = os.posix_spawn(
            sys.executable, arguments, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 7)]
        )
        assert os.waitpid(pid, 0) == (pid, 0)
        assert re.fullmatch(rf"pid \d+\nexit {3 << 8} \d+\n", ours.recv(1024).decode())
    assert (tmp_path / "here").exists()
