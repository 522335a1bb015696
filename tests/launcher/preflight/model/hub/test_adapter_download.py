"""An adapter from the hub."""

import json

import pytest

from launcher.errors import StartError
from launcher.preflight.model.hub.adapter_download import fetch_adapter
from shard.checkpoint.errors import CheckpointError
from tests.support.hub import MODEL

WEIGHTS = "adapter_model.safetensors"


def publish(hub, **config):
    weights = hub.files["model.safetensors"]
    hub.files = {
        "adapter_config.json": json.dumps({"peft_type": "LORA", **config}).encode(),
        **dict.fromkeys((WEIGHTS, "adapter_model.bin", f"checkpoint-5/{WEIGHTS}", "tokenizer.json"), weights),
    }


@pytest.mark.parametrize("source", [MODEL, f"{MODEL}@{'a' * 40}"])
def test_only_its_two_files_are_fetched_and_only_once(hub, page, source):
    publish(hub)
    path = fetch_adapter(source, page)
    assert path.read_bytes() == hub.files[WEIGHTS]
    assert sorted(each.name for each in path.parent.iterdir()) == ["adapter_config.json", WEIGHTS]
    hub.requests.clear()
    assert fetch_adapter(source, page) == path
    assert not hub.requests


def test_a_feature_is_refused_before_the_weights_are_fetched(hub, page):
    publish(hub, use_dora=True)
    with pytest.raises(CheckpointError, match="DoRA"):
        fetch_adapter(MODEL, page)
    assert not hub.weight_transfers()


@pytest.mark.parametrize(("source", "expected"), [(MODEL, "lacks adapter_config"), (f"{MODEL}@no", "follows the @")])
def test_a_repository_without_it(hub, page, source, expected):
    with pytest.raises(StartError, match=expected):
        fetch_adapter(source, page)
