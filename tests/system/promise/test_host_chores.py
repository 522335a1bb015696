"""What happens to a machine in the ordinary course of things leaves the server serving and recovering."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
import shard
import shard_kernels
import shard_proto
from tests.support import checkpoints
from tests.support.server import LAUNCHER, command
from tests.support.streams import GATE, Stream, held_stream, release

CONSTRAINED = {"regex": "[a-z ]{80}", "ignore_eos": False}


@pytest.fixture
def model(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path / "model")


def touch(weights):
    os.utime(weights, (1, 1))


def restore_from_backup(weights):
    shutil.copy(weights, weights.with_suffix(".new"))
    weights.with_suffix(".new").replace(weights)


@pytest.mark.parametrize("chore", [touch, restore_from_backup])
def test_weights_with_the_same_bytes_change_nothing(launch, model, chore):
    server = launch(model=model, fault=GATE)
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    chore(model / "model.safetensors")
    release(server)
    assert (stream.result(), server.incidents()) == (expected, [])
    server.kill_shard()
    assert Stream(server, "a").result() == expected
    assert (server.incidents("cause"), server.status()["generation"]) == ([("killed",)], 1)


def test_a_stream_waits_while_the_same_weights_are_copied_over_themselves(launch, model):
    server = launch(model=model, fault=GATE)
    weights = model / "model.safetensors"
    contents = weights.read_bytes()
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    weights.write_bytes(contents[:1000])
    release(server)
    server.wait_event("reload failed; the old config stays")
    weights.write_bytes(contents)
    assert stream.result() == expected


def test_changed_weights_end_only_the_streams_that_began_on_the_old_and_are_loaded(launch, model, tiny):
    server = launch(model=model, fault=GATE)
    old = Stream(server, "a").result()
    begun = held_stream(server, "a")
    not_begun = Stream(server, "a", "http")
    server.wait(lambda: server.metric("launcher_requests_live") == 2)
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-200_000, os.SEEK_END)
        weights.write(bytes(100_000))
    release(server)
    assert "the model that began this answer has failed" in begun.result().error
    new = Stream(server, "a").result()
    assert new.text == not_begun.result().text != old.text
    assert new == Stream(launch(model=model), "a").result()
    assert (server.incidents("cause"), server.status()["generation"]) == ([("weights_changed",)], 2)


def assert_serves_recovers_and_reloads(server, constrained):
    for kill in (server.kill_shard, server.kill_shard, lambda: os.kill(server.status()["router_pid"], signal.SIGKILL)):
        stream = held_stream(server, "a", "http")
        kill()
        release(server)
        assert stream.result().usage == (1, 60)
    os.kill(server.status()["helper_pid"], signal.SIGKILL)
    assert Stream(server, "a", **CONSTRAINED).result() == constrained
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reloaded")
    assert Stream(server, "a", **CONSTRAINED).result() == constrained
    assert {cause for (cause,) in server.incidents("cause")} == {"killed"}


def test_the_temporary_folder_may_be_cleaned_out(launch, tmp_path):
    server = launch({"shards.tensor_parallel": 2}, fault=GATE, env={"TMPDIR": str(tmp_path)})
    constrained = Stream(server, "a", **CONSTRAINED).result()
    (run_directory,) = tmp_path.glob("shardkeeper-run-*")
    shutil.rmtree(run_directory)
    assert_serves_recovers_and_reloads(server, constrained)


@pytest.mark.long
def test_no_folder_needs_any_room(launch, tmp_path):
    full = f"mount -t tmpfs -o size=4k,nr_inodes=1 none {tmp_path} && mount --bind {tmp_path} /dev/shm"
    if subprocess.run(["unshare", "--mount", "sh", "-c", full], check=False, capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    no_other_folder = 'import tempfile\ntempfile._candidate_tempdir_list = lambda: [os.environ["TMPDIR"]]\n'
    prefix = ["unshare", "--mount", "sh", "-c", f'{full} && exec "$@"', "sh"]
    server = launch(fault=GATE + no_other_folder, env={"TMPDIR": str(tmp_path)}, prefix=prefix, forked=False)
    assert Stream(server, "a", **CONSTRAINED).result().finish_reason == "stop"
    server.kill_shard()
    assert Stream(server, "a").result().usage == (1, 60)


@pytest.mark.long
def test_the_running_version_outlasts_an_upgrade(launch, tmp_path):
    site = tmp_path / "site"
    for package in (launcher, shard, shard_kernels, shard_proto):
        shutil.copytree(Path(package.__file__).parent, site / package.__name__)
    server = launch({"supervisor.spares": 1}, fault=GATE, env={"PYTHONPATH": str(site)}, forked=False)
    constrained = Stream(server, "a", **CONSTRAINED).result()

    for path in [path for path in site.rglob("*") if path.suffix in (".py", ".so", ".h")]:
        path.unlink()
        path.write_text("raise SystemExit('this is the next version')")
    shutil.rmtree(site / "shard/engine")
    (site / "shard_proto/__init__.py").write_text('VERSION = "9.0.0"\n')
    server.wait(lambda: server.status()["installed_version"] == "9.0.0")

    assert_serves_recovers_and_reloads(server, constrained)
    assert (server.status()["version"], server.shard()["attention"]) == (shard_proto.VERSION, "cpu")
    assert "9.0.0 is installed" in command("status", "--url", server.url).stdout


def test_a_worker_gets_the_limit_on_open_files_that_the_launcher_was_given(launch, tmp_path):
    config = tmp_path / "config.toml"
    script = "echo limit $(ulimit -Sn) ${SHARDKEEPER_OPEN_FILES:-alone}; sleep 100"
    config.write_text(f"[[worker]]\nname = 'w'\ncommand = ['sh', '-c', '{script}']\n")
    server = launch(model=None, arguments=[config], prefix=["prlimit", "--nofile=1000:4000"], forked=False)
    server.wait_event("limit 1000 alone")


def test_an_accent_in_the_config_works_in_the_c_locale(tiny, tmp_path):
    checkpoints.copy(tiny, tmp_path / "modèle")
    config = tmp_path / "config.toml"
    config.write_text('[model]\nid = "./modèle"\nserved_name = "café"\n[shards]\ndevice = "cpu"\n', "utf-8")
    variables = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    checked = subprocess.run(
        [sys.executable, *LAUNCHER, "check", config], env=variables, capture_output=True, check=False
    )
    assert (checked.returncode, "café".encode() in checked.stdout) == (0, True), checked.stderr
