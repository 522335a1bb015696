"""Downloads from a mock hub."""

import json
import os

import pytest

from tests.support.hub import MockHub
from tests.support.server import command
from tests.support.streams import Stream

UNWANTED = (
    "pytorch_model.bin",
    "consolidated.safetensors",
    "onnx/model.onnx",
    "original/model.safetensors",
    "vocab.json",
    "run_me.py",
)


@pytest.fixture
def hub(tiny, tmp_path):
    hub = MockHub({path.name: path.read_bytes() for path in tiny.iterdir()} | dict.fromkeys(UNWANTED, b"x"))
    # A token in the environment is for the real hub alone.
    hub.env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_TOKEN": "",
        "HF_HUB_OFFLINE": "0",
    }
    yield hub
    hub.close()


def check(hub, model="org/model", *arguments):
    result = command(
        "check", "--model", model, "--json", "--set=shards.device=cpu", *arguments, env=os.environ | hub.env
    )
    return result.returncode, "\n".join(json.loads(result.stdout)["problems"])


def test_only_what_is_needed_is_fetched_once_and_the_revision_stays_pinned(launch, hub, tiny):
    server = launch({"shards.replicas": 2}, model="org/model", env=hub.env)
    assert sorted(hub.downloads()) == [(path.name, 0) for path in sorted(tiny.iterdir())]
    expected, hub.commit = Stream(server, "a").result(), "b" * 40
    hub.requests.clear()
    server.kill_shard()
    server.wait_restarts(1)
    assert Stream(server, "a").result() == expected
    assert check(hub) == (0, "")
    assert hub.requests == [], "a complete cache needs no hub"


def test_a_download_shows_its_bytes_and_resumes_after_a_kill_and_after_a_broken_connection(launch, hub):
    hub.hold_at = 300_000
    server = launch(model="org/model", env=hub.env, wait=False)
    server.wait(lambda: server.get("/health").json()["detail"] == "preflight: downloading 43%")
    progress = server.wait(lambda: [each for each in server.events("downloading") if each.get("bytes") == 300_000])[0]
    assert (progress["total_bytes"], progress["bytes_per_second"] > 0) == (len(hub.files["model.safetensors"]), True)
    server.close()
    hub.cut_at = 500_000
    assert check(hub) == (0, "")
    assert [start for name, start in hub.downloads() if name == "model.safetensors"] == [0, 300_000, 500_000]


def test_a_download_that_hangs_is_a_stall_and_is_resumed(hub):
    hub.hold_at = 1000
    assert check(hub, "org/model", "--set=supervisor.startup_stall_timeout=2") == (0, "")
    assert hub.downloads()[-1] == ("model.safetensors", 1000)


@pytest.mark.parametrize(
    ("arguments", "state", "code", "message"),
    [
        (["org/gated"], {}, 78, "org/gated is gated: accept its terms"),
        (["org/modle"], {}, 78, "check the spelling"),
        (["not an id"], {}, 78, "neither a folder nor a hub id"),
        (["org/model", "--set=model.revision=v9"], {}, 78, "has no revision 'v9'"),
        (["org/busy"], {}, 75, "is unreachable or failing"),
        ([], {"claimed_size": 10**18}, 75, "is too full for org/model"),
        ([], {"corrupt": True}, 75, "wrong checksum"),
    ],
)
def test_errors_say_which(hub, arguments, state, code, message):
    vars(hub).update(state)
    returned, problems = check(hub, *arguments)
    assert (returned, message in problems) == (code, True), problems


def test_an_unreachable_hub_may_work_later(hub):
    hub.close()
    code, problems = check(hub)
    assert (code, f"{hub.url} is unreachable" in problems) == (75, True)


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}'
    assert "quantised with gptq" in check(hub)[1]
    assert ("model.safetensors", 0) not in hub.downloads()
