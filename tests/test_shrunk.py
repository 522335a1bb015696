"""The script that shrinks configs: it keeps their structure, and its check can fail."""

import json
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.shrunk import checkpoint, comparison, serving, sources
from tests.shrunk.__main__ import main
from tests.shrunk.check import Options, Outcome, Row, check, check_apart, serve
from tests.support import checkpoints

OPTIONS = Options({})
MISTRAL = {
    "model_type": "mistral",
    "hidden_size": 4096,
    "head_dim": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "sliding_window": 4096,
    "rope_theta": 10000.0,
    "eos_token_id": [31000, 31001],
    "pad_token_id": 31000,
}
KIMI = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "num_hidden_layers": 12,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["model.layers.1.self_attn", "model.layers.11.mlp"],
    },
}
GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 18,
    "num_kv_shared_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 32,
    "per_layer_config": {str(layer): {"head_dim": 64, "num_key_value_heads": 4} for layer in range(2, 18, 3)},
}


def write_configs(folder, **configs):
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return sources.find(folder)


def test_uneven_heads_and_shared_caches_are_kept():
    side_file = {"quantization": {"exclude_modules": ["lm_head", "model.layers.5.mlp*", "model.layers.13.mlp*"]}}
    config, side_file = checkpoint.shrink(GEMMA, side_file)
    assert config["layer_types"] == GEMMA["layer_types"][:6]
    assert (config["num_hidden_layers"], config["num_kv_shared_layers"]) == (6, 3)
    assert (config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]) == (16, 8, 32)
    assert config["per_layer_config"] == {layer: {"head_dim": 64, "num_key_value_heads": 2} for layer in "25"}
    assert 2 * config["sliding_window"] < max(comparison.PROMPT_LENGTHS)
    assert side_file["quantization"]["exclude_modules"] == ["lm_head", "model.layers.4.mlp*"]


def test_spelling_experts_and_quantisation_are_kept(tmp_path):
    model = checkpoint.write(*checkpoint.shrink(KIMI, None), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["model_type"] == "kimi_k2"
    assert config["rope_scaling"] == {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    assert not config.keys() & {"rope_parameters", "routed_scaling_factor", "qk_rope_head_dim"}
    assert (config["num_hidden_layers"], config["first_k_dense_replace"]) == (4, 3)
    assert (config["n_routed_experts"], config["n_group"], config["topk_group"]) == (16, 4, 2)

    tensors = load_file(tmp_path / "model.safetensors")
    packed = {name.removesuffix(".weight") for name, each in tensors.items() if each.dtype == torch.float8_e4m3fn}
    assert {"model.layers.0.self_attn.o_proj", "model.layers.3.mlp.experts.15.up_proj"} <= packed
    assert not packed & {"model.layers.1.self_attn.o_proj", "model.layers.3.mlp.gate", "lm_head"}
    assert [name for name, tensor in model.state_dict().items() if tensor.std() < 0.01] == []


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return folder, checkpoint.write(*checkpoint.shrink(MISTRAL, None), folder)


def test_special_tokens_fit_the_vocabulary(mistral):
    config = json.loads((mistral[0] / "config.json").read_text())
    assert (config["eos_token_id"], config["pad_token_id"]) in [([3, 4], 3), ([4, 3], 4)]


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({}, Outcome.NATIVE),
        ({"sliding_window": 25}, Outcome.WRONG),
        pytest.param({"rope_theta": 10100.0}, Outcome.WRONG, marks=pytest.mark.long),
        ({"num_key_value_heads": 4}, Outcome.REFUSED),
    ],
)
def test_a_small_difference_from_transformers_is_found(mistral, tmp_path, changes, outcome):
    folder, model = mistral
    checkpoints.edit_json(checkpoints.copy(folder, tmp_path) / "config.json", **changes)
    assert serve(Row("mistral"), tmp_path, model, OPTIONS).outcome == outcome


@pytest.mark.parametrize(
    ("scores", "wrong_answers", "is_forgiven"),
    [
        ([1, 2e-6, 0], 1, True),
        ([1, 2e-6, 0], 3, False),
        ([1, 0.1, 0], 1, False),
        ([1, -torch.inf, -torch.inf], 1, False),
    ],
)
def test_only_a_near_tie_earns_other_prompts(scores, wrong_answers, is_forgiven):
    logits = torch.tensor([[[0.0, 1.0]]])
    offsets = iter([0.1] * wrong_answers + [0])

    def model(**_):
        torch.tensor(scores).topk(2)
        return SimpleNamespace(logits=logits)

    def answer(prompts):
        return [([0], [float(logits.log_softmax(-1)[0, 0, 0]) + next(offsets)])] * len(prompts)

    assert (comparison.error(model, answer) <= comparison.TOLERANCE) == is_forgiven


@pytest.mark.long
@pytest.mark.parametrize("options", [Options({}, ranks=2), Options({}, server=True)])
def test_other_ways_to_serve(mistral, options):
    assert serve(Row("mistral"), *mistral, options).outcome == Outcome.NATIVE


@pytest.mark.parametrize(
    ("config", "outcome", "reason"),
    [
        ('{"model_type": ', Outcome.UNCHECKED, "a.json cannot be read as JSON: Expecting value"),
        ("[]", Outcome.UNCHECKED, "a.json holds no JSON object"),
        (MISTRAL | {"hidden_size": "wide"}, Outcome.UNCHECKED, "hidden_size"),
        (MISTRAL | {"quantization_config": {"quant_method": "hqq"}}, Outcome.UNCHECKED, "no writer"),
        ({"model_type": "novel"}, Outcome.UNKNOWN, "'novel'"),
        ({"model_type": "vit", "architectures": ["ViTModel"]}, Outcome.NOT_GENERATING, "ViTModel"),
    ],
)
def test_a_config_that_is_not_served_gets_a_reason(tmp_path, config, outcome, reason):
    (source,) = write_configs(tmp_path, a=config)
    row = check(source, tmp_path / "out", OPTIONS)
    assert row.outcome == outcome
    assert reason in row.reason


def test_an_exception_while_serving_is_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(serving.Local, "generate", lambda *_, **__: 1 / 0)
    (source,) = write_configs(tmp_path, a=MISTRAL)
    row = check(source, tmp_path / "out", OPTIONS)
    assert (row.outcome, row.reason) == (Outcome.CRASHED, "ZeroDivisionError: division by zero")


def test_configs_are_found_as_files_and_as_folders(tmp_path):
    (tmp_path / "b").mkdir()
    write_configs(tmp_path / "b", config={"b": 1})
    found = write_configs(tmp_path, **{"a.1": {"a": 1}, "a.1.hf_quant_config": {"side": 1}})
    assert {each.name: each.read() for each in found} == {"a.1": ({"a": 1}, {"side": 1}), "b": ({"b": 1}, None)}


@dataclass
class Deadly:
    """A source that kills the process that is given it."""

    name: str = "deadly"

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@pytest.mark.long
def test_a_process_that_dies_gives_a_row(tmp_path):
    row = check_apart(Deadly(), tmp_path, OPTIONS)
    assert (row.outcome, row.reason) == (Outcome.CRASHED, "its process ended with SIGKILL")


@pytest.mark.long
def test_the_command_goes_on_after_a_failure_and_exits_with_1(tmp_path, capsys):
    write_configs(tmp_path, broken="{", gemma=GEMMA, kimi=KIMI, novel={"model_type": "novel"})
    assert main([str(tmp_path), "--keep", str(tmp_path / "kept")]) == 1
    assert "4 configs: 2 native, 1 unknown to transformers, 1 NOT CHECKED" in capsys.readouterr().out
    assert (tmp_path / "kept/kimi/model.safetensors").exists()
    assert main([str(tmp_path), "novel"]) == 0


@pytest.mark.parametrize("architecture", ["XLMRobertaModel", "XLMRobertaForSequenceClassification"])
def test_an_embedder_or_a_reranker_is_compared_too(tmp_path, monkeypatch, architecture):
    config = {"model_type": "xlm-roberta", "architectures": [architecture], "id2label": {"0": "relevant"}}
    model = checkpoint.write(*checkpoint.shrink(config | {"num_hidden_layers": 2}, None), tmp_path)
    assert serve(Row("encoder"), tmp_path, model, Options({})).outcome == Outcome.NATIVE
    monkeypatch.setattr("shard.pooling.encoder._positions_after_padding", lambda tokens, *_: 0 * tokens)
    assert serve(Row("encoder"), tmp_path, model, Options({})).outcome == Outcome.WRONG
