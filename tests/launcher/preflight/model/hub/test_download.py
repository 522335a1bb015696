"""What is downloaded from a hub or a mirror, and how its bytes are counted."""

import pytest

from shard_proto.progress import Phase
from tests.support.hub import CHUNK, MODEL, WEIGHTS, files_in
from tests.support.local import preflight


@pytest.mark.parametrize(
    "quirks",
    [
        {},
        {"redirects": False, "omits_length_on": ("HEAD",)},
        {"redirects": False, "omits_length_on": ("HEAD",), "listed_metadata": ()},
        {"redirects": False, "omits_length_on": ("HEAD",), "listed_metadata": (), "etag_is_checksum": False},
        {"etag_is_checksum": False},
        {"listed_metadata": ("size",)},
    ],
    ids=str,
)
def test_whatever_the_hubs_own_client_downloads_is_downloaded_and_counted(hub, fetch, page, quirks):
    vars(hub).update(quirks)
    assert files_in(fetch()) == hub.files
    assert page.phase == Phase.DOWNLOADING
    assert page.done == page.total == len(hub.files[WEIGHTS])


def test_a_mirror_that_never_tells_a_length_gives_bytes_without_a_total(hub, fetch, page):
    vars(hub).update(redirects=False, omits_length_on=("HEAD", "GET"), listed_metadata=())
    assert files_in(fetch()) == hub.files
    assert (page.done, page.total) == (len(hub.files[WEIGHTS]), 0)


def test_the_bytes_of_several_files_add_up(hub, fetch, page):
    weights = hub.files.pop(WEIGHTS)
    for number in range(1, 7):
        hub.files[f"model-{number}-of-6.safetensors"] = weights[: number * 50_000]
    assert files_in(fetch()) == hub.files
    assert page.done == page.total == 21 * 50_000


def test_xet_downloads_and_counts_its_bytes(hub, fetch, page):
    pytest.importorskip("hf_xet")
    hub.uses_xet = True
    assert files_in(fetch()) == hub.files
    assert hub.weight_transfers() == []
    assert "/xet/block" in [request.path for request in hub.requests]
    assert page.done == page.total == len(hub.files[WEIGHTS])


def test_a_broken_connection_is_resumed(hub, fetch, page):
    hub.cut_at = 7 * CHUNK
    assert files_in(fetch()) == hub.files
    assert hub.weight_transfers() == [0, 7 * CHUNK]
    assert page.done == page.total


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}'
    assert "quantised with hqq" in preflight(MODEL).problems[0]
    assert hub.weight_transfers() == []


def test_a_repository_of_another_kind_is_refused_by_its_names(hub):
    hub.files = {"model.onnx": b"ONNX"}
    assert "org/model holds ONNX weights" in preflight(MODEL).problems[0]
    assert hub.downloads() == []


def test_the_head_of_a_cluster_fetches_no_weights(hub, fetch):
    assert (fetch(weights=False) / "tokenizer.json").exists()
    assert hub.weight_transfers() == []
