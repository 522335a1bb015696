"""The compose files, read by Docker Compose, which then runs the first on podman's Docker-compatible socket."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.deploy.service import in_container
from tests.deploy.tools import DEPLOY, attempt, repeated, run
from tests.support.server import wait_until

CPU = DEPLOY / "compose.yaml"
GPU = DEPLOY / "compose.gpu.yaml"
VARIABLES = ["MODEL_ID", "NUM_SHARD", "HF_TOKEN", "LAUNCHER_API_KEY", "TORCH_BUILD"]


@pytest.fixture
def compose(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and "Docker Compose version" in attempt(*command, "version").stdout:
            return command
    pytest.skip("needs Docker Compose 2 or newer: the package docker-compose of Debian 13 or of conda-forge")


def resolved(compose, *files):
    return json.loads(run(*compose, *repeated("--file", files), "config", "--format=json"))["services"]["shardkeeper"]


def test_the_first_file_builds_the_image_for_the_cpu(compose):
    service = resolved(compose, CPU)
    assert os.path.samefile(f"{service['build']['context']}/{service['build']['dockerfile']}", DEPLOY / "Dockerfile")
    assert service["build"]["args"] == {"TORCH_BUILD": "cpu"}


def test_the_second_adds_the_gpus(compose, monkeypatch):
    monkeypatch.setenv("TORCH_BUILD", "cu126")
    service = resolved(compose, CPU, GPU)
    assert (service["image"], service["build"]["args"]) == ("shardkeeper:cu126", {"TORCH_BUILD": "cu126"})
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert service["read_only"]


@pytest.fixture
def engine(sandbox, monkeypatch):
    socket = "/run/engine.sock"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
    with subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{socket}"]) as service:
        wait_until(lambda: os.path.exists(socket), "podman's socket")
        yield
        service.terminate()


def test_it_serves_and_keeps_its_history_through_down_and_up(compose, engine, image, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_ID", "/model")
    built_already = {"image": image, "pull_policy": "never", "volumes": [f"{model}:/model:ro"]}
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"services": {"shardkeeper": built_already}}))
    compose = [*compose, *repeated("--file", [CPU, tmp_path / "model.yaml"])]

    run(*compose, "up", "--detach", "--no-build")
    server = in_container("shardkeeper-shardkeeper-1", "http://127.0.0.1:8000", key=None).wait_ready()
    server.assert_unprivileged(10001)
    incident = server.assert_survives_a_shard_kill()
    # There is no key, and what comes through a published port does not come from loopback.
    assert server.request("POST", "/admin/reload").status_code == 403
    server.assert_reloads(lambda: server.run("launcher", "reload"))

    server.assert_drains(lambda: run(*compose, "down"))
    run(*compose, "up", "--detach", "--no-build")
    server.wait_ready().assert_remembers(incident, "launcher", "incidents")
