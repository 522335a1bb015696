"""Preflight refuses an adapter by its name and its feature."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.families import tiny as tiny_models
from tests.support.formats import adapters
from tests.support.local import preflight

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
IN_THE_TOWER = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"


def refusal(base, folder):
    problems = preflight(base, adapters.setting(sql=folder)).problems
    assert all(problem.startswith("adapter sql: ") for problem in problems)
    return "\n".join(problems)


def with_tensors(source, folder, changes):
    """None removes a tensor."""
    file = checkpoints.copy(source, folder) / "adapter_model.safetensors"
    tensors = load_file(file) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, file)
    return folder


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"use_dora": True}, "DoRA (use_dora)"),
        ({"modules_to_save": ["norm"]}, "(modules_to_save)"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"target_modules": ["q_proj", "lm_head"]}, "'lm_head': a term for the head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "a term for the embedding"),
    ],
)
def test_features_as_peft_saves_them(tiny, tmp_path, options, expected):
    message = refusal(tiny, adapters.make(tiny, tmp_path, **options))
    assert expected in message and "merge_and_unload" in message


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"r": 5}, "lack the rank 5"),
        ({"r": 0}, "lack the rank 0"),
        ({"lora_alpha": "8"}, "lora_alpha, which should be a number"),
        ({"rank_pattern": {"(": 4}}, "wrong regular expression in rank_pattern"),
        ({"alpha_pattern": [1]}, "alpha_pattern that is not an object"),
        ({"base_model_name_or_path": "another/name"}, None),
    ],
)
def test_configs(tiny, pair, tmp_path, changes, expected):
    checkpoints.edit_json(checkpoints.copy(pair["one"], tmp_path) / "adapter_config.json", **changes)
    message = refusal(tiny, tmp_path)
    assert expected in message if expected else not message


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 95)}, "shape [96, 95], but the model's has [96, 96]"),
        ({f"{QUERY}.lora_A.weight": None}, "only one of lora_A and lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.ones(0)}, "empty"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 96, dtype=torch.int8)}, "only floats"),
        ({f"{QUERY}.base_layer.bias": torch.ones(96)}, "q_proj.base_layer.bias': it has a tensor that is no LoRA term"),
        (
            {f"{IN_THE_TOWER}.lora_A.weight": torch.ones(4, 96), f"{IN_THE_TOWER}.lora_B.weight": torch.ones(96, 4)},
            "vision_tower.encoder.layers.0.self_attn.q_proj': the language model has no such matrix",
        ),
        (
            {f"{IN_THE_TOWER}.lora_A.weight": torch.ones(4, 96), f"{IN_THE_TOWER}.lora_B.weight": torch.zeros(96, 4)},
            None,
        ),
    ],
)
def test_tensors(tiny, pair, tmp_path, changes, expected):
    message = refusal(tiny, with_tensors(pair["one"], tmp_path, changes))
    assert expected in message if expected else not message


def test_every_wrong_adapter_is_named(tiny, pair, tmp_path):
    base = checkpoints.make(tmp_path / "base", "llama", num_hidden_layers=1)
    settings = adapters.setting(deep=pair["one"], gone=tmp_path / "gone", model=tiny)
    deep, gone, model = preflight(base, settings).problems
    assert deep.startswith("adapter deep: 'model.layers.1.") and "and 4 more: the language model has no such" in deep
    assert gone.startswith("adapter gone: ") and "No such file" in gone
    assert model.startswith("adapter model: ") and "has no adapter_model.safetensors" in model


@pytest.mark.long
def test_the_expansion_of_latent_attention(tmp_path):
    base = tiny_models.make(tmp_path / "base", "deepseek_v3")
    folder = adapters.make(base, tmp_path / "adapter", target_modules=["kv_b_proj"])
    assert "kv_b_proj': a term for the expansion of latent attention" in refusal(base, folder)


@pytest.mark.long
def test_a_base_that_runs_through_transformers(pair, tmp_path):
    assert "olmo2 runs through transformers" in refusal(checkpoints.make(tmp_path, "olmo2"), pair["one"])
