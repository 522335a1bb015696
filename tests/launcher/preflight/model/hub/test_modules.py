"""An embedder's download has the files of its modules, and none of its copies for other runtimes."""

import shutil
from pathlib import Path

import pytest

from tests.support.hub import MODEL
from tests.support.local import preflight
from tests.support.pooling import tiny as makers

COPIES = ("onnx/model.onnx", "onnx/config.json", "openvino/openvino_model.bin", "2_Dense/pytorch_model.bin")


@pytest.fixture
def needed(hub, tmp_path):
    folder = makers.embedder(tmp_path / "made", dense=[{"out_features": 8}], max_seq_length=20, prompts={"query": "q"})
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.files = files | dict.fromkeys(COPIES, b"unused")
    return sorted(files)


def test_only_what_is_needed_is_fetched(needed, fetch):
    folder = fetch()
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()) == needed
    assert preflight(MODEL).plan.model.pooling.dimensions == 8


def test_a_cache_without_the_modules_is_completed(needed, fetch):
    folder = fetch()
    for name in ("modules.json", "1_Pooling/config.json"):
        (folder / name).unlink()
    assert preflight(MODEL).plan.model.pooling.dimensions == 8


def test_offline_such_a_cache_is_not_taken_for_another_kind_of_model(needed, fetch, monkeypatch):
    (fetch() / "modules.json").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in preflight(MODEL).problems[0]


def test_a_decoder_that_embeds_is_no_chat_model_in_a_cache_that_transformers_has_filled(hub, tmp_path, monkeypatch):
    folder = makers.embedder(tmp_path / "made", "qwen3", ("lasttoken",))
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.files |= {"generation_config.json": b"{}", "chat_template.jinja": b"{{ messages }}"}
    model = "org/Model-Embedding"
    monkeypatch.setattr("tests.support.hub.MODEL", model)
    snapshot = Path(preflight(model).plan.model.folder)
    (snapshot / "modules.json").unlink()
    shutil.rmtree(snapshot.parent.parent / "shardkeeper")
    assert preflight(model).plan.model.pooling.task == "embed"
