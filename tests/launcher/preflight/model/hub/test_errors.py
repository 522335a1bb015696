"""Who is blamed when a download fails, and with which exit code."""

import errno

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.hub import MODEL, WEIGHTS, Refusal, files_in
from tests.support.local import preflight


def test_a_refusal_by_xets_storage_says_how_to_do_without_it(hub, failure):
    pytest.importorskip("hf_xet")
    hub.uses_xet = True
    hub.refusals.append(Refusal("/reconstructions/", 403))
    error = failure()
    assert error.exit_code == 75
    assert hub.storage_url.removeprefix("http://") in str(error)
    assert "HF_HUB_DISABLE_XET=1" in str(error)


@pytest.mark.parametrize("status", [401, 403, 404, 503, "closed"])
def test_a_failure_of_the_storage_host_names_that_host(hub, failure, status):
    if status == "closed":
        hub.close_storage()
    else:
        hub.refusals.append(Refusal("/storage/", status))
    error = failure()
    assert error.exit_code == 75
    assert str(error).startswith(hub.storage_url.removeprefix("http://") + ", which stores the hub's files,")
    assert "secret" not in str(error)


@pytest.mark.parametrize(
    ("refusal", "exit_code", "message"),
    [
        (Refusal(".", 403, body=b"<html>Blocked"), 75, "is unreachable or failing (HTTP 403)"),
        (Refusal(".", 200, body=b"<html>Log in"), 75, "is unreachable or failing (its answer is not JSON)"),
        (Refusal("HEAD .*tokenizer.json", 403), 75, "is unreachable or failing (HTTP 403)"),
        (Refusal("HEAD .*safetensors", 404), 75, "is unreachable or failing (HTTP 404)"),
        (Refusal(".", 403, {"X-Error-Message": "The token lacks access"}), 78, "no such model that you may read"),
        (Refusal(".", 401), 78, "no such model that you may read (HTTP 401)"),
        (Refusal(".", 404), 78, "no such model that you may read (HTTP 404)"),
        (Refusal("/resolve/", 403, {"X-Error-Code": "GatedRepo"}), 78, "is gated"),
    ],
)
def test_a_firewalls_refusal_is_told_from_the_hubs(hub, failure, refusal, exit_code, message):
    hub.refusals.append(refusal)
    error = failure()
    assert message in str(error)
    assert error.exit_code == exit_code


@pytest.mark.parametrize(
    ("asked", "state", "exit_code", "message"),
    [
        ({"model": "org/gated"}, {}, 78, "org/gated is gated: accept its terms"),
        ({"model": "org/modle"}, {}, 78, "check the spelling"),
        ({"model": "not an id"}, {}, 78, "neither a folder nor a hub id"),
        ({"revision": "v9"}, {}, 78, "has no revision 'v9'"),
        ({"model": "org/busy"}, {}, 75, "is unreachable or failing"),
        ({}, {"claimed_size": 10**18}, 75, "is too full for org/model"),
    ],
)
def test_errors_say_which(hub, failure, asked, state, exit_code, message):
    vars(hub).update(state)
    error = failure(**asked)
    assert message in str(error)
    assert error.exit_code == exit_code
    assert hub.weight_transfers() == []


def test_an_unreachable_hub_may_work_later(hub):
    hub.close()
    result = preflight(MODEL)
    assert result.exit_code == 75
    assert f"{hub.url} is unreachable" in result.problems[0]


def test_offline_mode_asks_nobody(hub, failure, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in str(failure())
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_named(failure, cache):
    cache.write_text("a file in the place of the folder")
    error = failure()
    assert f"cannot write to the model cache {cache}" in str(error)
    assert error.exit_code == 78


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"corrupt": True}, "wrong checksum"),
        ({"redirects": False, "omits_length_on": ("HEAD", "GET"), "cut_at": 1000}, "arrived with 1,000 of"),
        ({"redirects": False, "refusals": [Refusal("HEAD .*safetensors", 200, body=b"")]}, "is empty"),
    ],
)
def test_a_bad_download_is_not_left_in_the_cache(hub, fetch, failure, cache, state, message):
    vars(hub).update(state)
    for refusal in hub.refusals:
        refusal.headers = {"ETag": '"empty"', "X-Repo-Commit": hub.commit}
    error = failure()
    assert message in str(error)
    assert error.exit_code == 75
    assert list(cache.rglob(WEIGHTS)) == []
    hub.corrupt = False
    hub.refusals.clear()
    assert files_in(fetch()) == hub.files


@pytest.mark.parametrize("bug", [KeyError("hidden_size"), OSError(errno.ENOENT, "No such file"), RuntimeError("bug")])
def test_a_bug_while_vetting_is_not_blamed_on_the_hub_or_the_cache(fetch, bug):
    def vet(_folder, _names):
        raise bug

    with pytest.raises(type(bug)) as raised:
        fetch(vet)
    assert raised.value is bug


@pytest.mark.parametrize("bug", [TypeError, RuntimeError])
def test_a_bug_inside_a_download_is_not_blamed_on_the_hub(fetch, monkeypatch, bug):
    def broken(*_, **__):
        raise bug

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", broken)
    with pytest.raises(bug):
        fetch()
