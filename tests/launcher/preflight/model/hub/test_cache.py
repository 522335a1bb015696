"""A cache that earlier starts, other servers and other tools have written to."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from launcher.preflight.model.hub import download
from shard_proto.progress import Progress
from tests.support.hub import CHUNK, MODEL, RATE_LIMITED, WEIGHTS, Refusal, files_in
from tests.support.local import preflight
from tests.support.server import wait_until

TEMPLATE = "Q: {{ messages[0].content }}"


def fill_cache_as_another_tool(hub, names):
    for name in names:
        path = huggingface_hub.hf_hub_download(MODEL, name)
    hub.requests.clear()
    return Path(path).parent


def fill_cache_but_for_the_template(hub):
    """Moves the model's template into a file of its own, as transformers now saves it, and leaves that file out."""
    tokenizer_config = json.loads(hub.files["tokenizer_config.json"])
    del tokenizer_config["chat_template"]
    hub.files["tokenizer_config.json"] = json.dumps(tokenizer_config).encode()
    folder = fill_cache_as_another_tool(hub, hub.files)
    hub.files["chat_template.jinja"] = TEMPLATE.encode()
    return folder


def test_an_empty_weight_file_in_the_cache_is_fetched_again(hub, fetch):
    (fetch() / WEIGHTS).write_bytes(b"")
    assert files_in(fetch()) == hub.files


def test_a_complete_cache_needs_no_hub(hub, fetch):
    folder = fetch()
    hub.commit = "b" * 40
    hub.requests.clear()
    assert fetch() == folder
    assert hub.requests == []


def test_a_complete_cache_that_another_tool_filled_needs_no_hub(hub, fetch):
    folder = fill_cache_as_another_tool(hub, hub.files)
    assert fetch() == folder
    assert hub.requests == []


def test_a_template_that_another_tool_left_out_is_fetched_once(hub, fetch):
    folder = fill_cache_but_for_the_template(hub)
    assert preflight(MODEL).plan.model.chat_template == TEMPLATE
    assert hub.downloads() == [("chat_template.jinja", 0)]
    hub.requests.clear()
    assert fetch() == folder
    assert hub.requests == []


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_settings_that_another_tool_left_out_are_fetched(hub, fetch, name):
    fill_cache_as_another_tool(hub, hub.files.keys() - {name})
    assert files_in(fetch()) == hub.files


def test_the_hub_is_asked_only_once_for_a_file_that_the_model_does_not_have(hub, fetch):
    del hub.files["generation_config.json"]
    fill_cache_as_another_tool(hub, hub.files)
    fetch()
    assert len(hub.requests) == 1
    fetch()
    assert len(hub.requests) == 1


def test_the_librarys_own_listing_shows_what_a_filtered_download_left_out(hub):
    hub.files["chat_template.jinja"] = TEMPLATE.encode()  # It takes precedence over that in tokenizer_config.json.
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    assert preflight(MODEL).plan.model.chat_template == TEMPLATE


def test_a_small_file_that_was_removed_is_fetched_again(hub, fetch):
    (fetch() / "generation_config.json").unlink()
    assert files_in(fetch()) == hub.files


@pytest.mark.parametrize("trouble", ["closed", "hangs", "rate limit", "gated"])
def test_another_tools_cache_starts_without_the_hub_and_says_so(hub, fetch, warnings, sleeps, monkeypatch, trouble):
    folder = fill_cache_but_for_the_template(hub)
    if trouble == "closed":
        hub.close()
    elif trouble == "hangs":
        hub.hangs = True
        monkeypatch.setattr(download, "_OPTIONAL_LISTING_TIMEOUT", 0.1)
    elif trouble == "rate limit":
        hub.refusals.append(Refusal(".", 429, RATE_LIMITED))
    else:
        hub.refusals.append(Refusal("/resolve/", 401, {"X-Error-Code": "GatedRepo"}))
    assert fetch() == folder
    assert sleeps == []
    assert "may lack small files" in warnings()[-1].message


def test_another_tools_cache_starts_in_offline_mode_without_a_warning(hub, fetch, warnings, monkeypatch):
    folder = fill_cache_but_for_the_template(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == folder
    assert warnings() == []


def test_two_servers_share_one_download_and_both_show_its_bytes(hub, fetch, page, cache):
    hub.hold_at = 5 * CHUNK
    second_page = Progress()
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(fetch)
            wait_until(lambda: page.done == 5 * CHUNK)
            (part_file,) = cache.rglob("*.incomplete")
            os.utime(part_file, (0, 0))  # Only its lock shows that it is not abandoned.
            second = pool.submit(fetch, page=second_page)
            wait_until(lambda: second_page.done == 5 * CHUNK)
        finally:
            hub.let_go.set()
    assert first.result() == second.result()
    assert files_in(first.result()) == hub.files
    assert hub.weight_transfers() == [0, 5 * CHUNK]
    assert second_page.done == second_page.total == len(hub.files[WEIGHTS])


def test_what_a_killed_download_left_is_removed(hub, fetch):
    weights = fetch() / WEIGHTS
    part_file = weights.resolve().with_suffix(".0123abcd.incomplete")
    weights.resolve().rename(part_file)
    os.utime(part_file, (0, 0))
    assert files_in(fetch()) == hub.files
    assert not part_file.exists()
