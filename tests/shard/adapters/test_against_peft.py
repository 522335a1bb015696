"""Adapters beside each other and the base model in one batch, against PEFT."""

import pytest

from tests.shard.models.test_families import NATIVE
from tests.support import checkpoints
from tests.support.families import tiny as tiny_models
from tests.support.formats import adapters, gguf_files, quantised
from tests.support.ranks import local_ranks


def quick_or_long(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in names]


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(base, served=None, ranks=2, backend="cpu", auto_class="AutoModelForCausalLM", **options):
        folder = adapters.make(base, tmp_path / "adapter", auto_class=auto_class, **options)
        settings = adapters.setting(one=folder) | {"shards.backend": backend}
        adapters.assert_logits(base, [folder], local_ranks(served or base, ranks, monkeypatch, settings), auto_class)

    return check


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("cpu", 3), ("sdpa", 2)])
def test_two_adapters(tiny, pair, monkeypatch, backend, ranks):
    settings = adapters.setting(**pair) | {"shards.backend": backend}
    adapters.assert_logits(tiny, list(pair.values()), local_ranks(tiny, ranks, monkeypatch, settings))


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"k_proj": 9, r"layers\.1\..*_proj": 2}, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40}},
        {"use_rslora": True, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1], "r": 33},
        {"target_modules": "all-linear", "safe_serialization": False},
    ],
    ids=["patterns", "rsLoRA on one layer", "bin"],
)
def test_options(tiny, check, options):
    check(tiny, **options)


@pytest.mark.parametrize("family", quick_or_long(NATIVE, "phi3", "gpt2"))
def test_dense_families(tmp_path, check, family):
    check(checkpoints.make(tmp_path / "base", family, **NATIVE[family]))


@pytest.mark.parametrize("name", tiny_models.cases("qwen3_5_moe"))
def test_other_families(tmp_path, check, name):
    check(tiny_models.make(tmp_path / "base", name))


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_the_language_model_beside_a_tower(with_whole_tower, check, name):
    check(with_whole_tower(name).folder, ranks=1, auto_class="AutoModelForImageTextToText")


@pytest.mark.parametrize("name", quick_or_long(["gptq act-order", "awq", "ct nvfp4"], "gptq act-order"))
def test_quantised_bases(tmp_path, check, name):
    floats = checkpoints.make(tmp_path / "floats", "llama", **quantised.SHAPE)
    folder, twin = quantised.write(floats, tmp_path, quantised.WRITERS[name])
    check(twin, folder)


@pytest.mark.parametrize("family", quick_or_long(["llama", "qwen2", "phi3"], "llama"))
def test_gguf_bases(tmp_path, check, family):
    """Llama's files have the rows of queries and keys in another order."""
    source = checkpoints.make(tmp_path / "source", family, intermediate_size=160)
    check(tmp_path / "twin", gguf_files.convert(source, tmp_path / "model.gguf", "Q8_0", twin=tmp_path / "twin"))
