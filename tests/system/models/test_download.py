"""Downloads as only real processes show them: the progress that an operator sees, and a stall."""

import json
import os

import pytest

from tests.support.hub import CHUNK, MODEL, WEIGHTS, MockHub, files_in
from tests.support.server import command, forked_command
from tests.support.streams import Stream

UNWANTED = (
    "pytorch_model.bin",
    "consolidated.safetensors",
    "onnx/model.onnx",
    "original/model.safetensors",
    "vocab.json",
    "run_me.py",
)
HELD_AT = 5 * CHUNK


@pytest.fixture
def hub(tiny):
    hub = MockHub(files_in(tiny) | dict.fromkeys(UNWANTED, b"x"))
    yield hub
    hub.close()


@pytest.fixture
def env(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_TOKEN": "",  # A token in the environment is for the real hub alone.
        "HF_HUB_OFFLINE": "0",
    }


def test_a_download_shows_its_bytes_fetches_only_what_is_needed_and_pins_the_revision(launch, hub, env, tiny):
    hub.hold_at = HELD_AT
    total = len(hub.files[WEIGHTS])
    server = launch({"shards.replicas": 2}, model=MODEL, env=env, wait=False, forked=True)
    server.wait(lambda: server.get("/health").json()["detail"] == f"preflight: downloading {HELD_AT / total:.0%}")
    event, *_ = server.wait(lambda: [event for event in server.events("downloading") if event.get("bytes") == HELD_AT])
    assert event["total_bytes"] == total
    assert event["bytes_per_second"] > 0
    assert f"downloading {HELD_AT / total:.0%}" in forked_command("status", "--url", server.url).stdout

    hub.let_go.set()
    server.wait_ready()
    each_once = [(path.name, 0) for path in tiny.iterdir()]
    assert sorted(hub.downloads()) == sorted([*each_once, (WEIGHTS, HELD_AT)])

    expected = Stream(server, "a").result()
    hub.commit = "b" * 40
    hub.requests.clear()
    server.kill_shard()
    server.wait_restarts(1)
    assert Stream(server, "a").result() == expected
    assert hub.requests == []


def test_a_download_that_hangs_is_a_stall_and_is_begun_again(hub, env):
    hub.hold_at = HELD_AT
    settings = ["--set=shards.device=cpu", "--set=supervisor.startup_stall_timeout=2"]
    result = command("check", "--model", MODEL, "--json", *settings, env=os.environ | env)
    assert json.loads(result.stdout)["problems"] == []
    assert result.returncode == 0
    assert "stalled" in result.stderr
    assert hub.downloads()[-2:] == [(WEIGHTS, 0), (WEIGHTS, 0)]
