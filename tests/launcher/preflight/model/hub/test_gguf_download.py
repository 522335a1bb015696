"""One model of a repository of GGUF files is downloaded, and then starts without the hub."""

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.formats import gguf_files
from tests.support.hub import MODEL, WEIGHTS, Refusal, files_in
from tests.support.local import preflight

DEFAULT = "model-Q4_K_M.gguf"
SPLIT = ["F16/model-F16-00001-of-00002.gguf", "F16/model-F16-00002-of-00002.gguf"]


@pytest.fixture(scope="module")
def published(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    (folder / "F16").mkdir()
    gguf_files.convert(tiny, folder / DEFAULT, "BF16")
    gguf_files.convert(tiny, folder / "F16/model-F16.gguf", "F16", split_max_tensors=11)
    gguf_files.write(folder / "mmproj-F16.gguf", "clip", {})
    gguf_files.write(folder / "other-Q8_0.gguf", "mamba", {"padding": "x" * 100_000})
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}


@pytest.fixture
def hub(hub, published):
    hub.files = {"config.json": b'{"model_type": "llama"}', **published}
    return hub


def cached(cache):
    return sorted(str(path).partition("a" * 40 + "/")[2] for path in cache.glob("*/snapshots/**/*.*"))


def served(model_id, settings=None):
    result = preflight(model_id, settings)
    assert not result.problems
    assert (result.plan.model.name, result.plan.model.commit) == (model_id, "a" * 40)
    return [each.path.partition("a" * 40 + "/")[2] for each in result.plan.model.weights]


@pytest.mark.parametrize(("suffix", "chosen"), [("", [DEFAULT]), (":f16", SPLIT)])
def test_only_the_chosen_files_are_fetched_and_only_once(hub, cache, suffix, chosen):
    assert served(MODEL + suffix) == cached(cache) == chosen
    hub.requests.clear()
    assert served(MODEL + suffix) == chosen
    assert served(MODEL + suffix, {"model.revision": hub.commit}) == chosen
    assert hub.requests == []


def test_the_cache_of_one_quantisation_does_not_stand_in_for_another(hub):
    assert served(f"{MODEL}:F16") == SPLIT
    assert served(MODEL) == [DEFAULT]


def test_a_repository_with_both_serves_safetensors_unless_a_suffix_is_given(hub, tiny):
    hub.files |= files_in(tiny)
    assert served(f"{MODEL}:Q4_K_M") == [DEFAULT]
    assert served(MODEL) == [WEIGHTS]
    assert served(f"{MODEL}:Q4_K_M") == [DEFAULT]


def test_a_part_that_the_cache_has_lost_is_fetched_again(hub, fetch):
    first = fetch(model=f"{MODEL}:F16")
    (first.parent.parent / SPLIT[1]).resolve().unlink()
    assert served(f"{MODEL}:F16") == SPLIT


@pytest.mark.parametrize("suffix", ["", ":Q4_K_M"])
def test_a_file_that_another_tool_has_fetched_starts_offline(hub, monkeypatch, suffix):
    huggingface_hub.hf_hub_download(MODEL, DEFAULT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert served(MODEL + suffix) == [DEFAULT]
    assert hub.requests == []


def test_an_unknown_suffix_gets_the_list_and_downloads_nothing(hub):
    (problem,) = preflight(f"{MODEL}:Q5_K_M").problems
    assert problem.endswith("has no GGUF model Q5_K_M; choose one, as in org/model:F16, of: F16, Q4_K_M, Q8_0")
    assert hub.downloads() == []


def test_another_architecture_is_refused_by_its_first_bytes(hub, cache):
    (problem,) = preflight(f"{MODEL}:Q8_0").problems
    assert "other-Q8_0.gguf of org/model has the architecture mamba" in problem
    assert cached(cache) == []


def test_a_type_without_kernels_is_refused_by_its_name(hub):
    hub.files["model-UD-IQ2_M.gguf"] = hub.files[DEFAULT]
    (problem,) = preflight(f"{MODEL}:IQ2_M").problems
    assert "has tensors of type IQ2, for which there are no kernels" in problem
    assert hub.downloads() == []


def test_the_download_goes_on_if_the_first_bytes_cannot_be_had(hub):
    hub.refusals.append(Refusal("GET /storage/", 416, times=1))
    assert served(MODEL) == [DEFAULT]


def test_a_wrong_checksum_leaves_nothing_in_the_cache(hub, cache, failure):
    hub.corrupt = True
    assert "arrived with a wrong checksum" in str(failure())
    assert cached(cache) == []


def test_the_head_of_a_cluster_plans_from_the_file_and_pins_its_commit(hub, monkeypatch):
    monkeypatch.setattr("launcher.preflight.main.require_extra", lambda *_: None)
    monkeypatch.setattr("launcher.preflight.main.node_resources", lambda _: [{"CPU": 4.0}])
    result = preflight(f"{MODEL}:F16", {"cluster.ray_address": "127.0.0.1:1"})
    assert not result.problems
    assert (result.plan.model.commit, result.plan.max_context) == (hub.commit, 4096)
