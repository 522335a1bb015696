"""`launcher check --hardware` on a folder that holds only a config: its sizes, and how it reads to an operator."""

import json

import pytest
import torch
import transformers

from launcher.cli import check_report
from launcher.preflight.main import check
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Setup
from tests.support.hardware import LLAMA_1B, machine, shape
from tests.support.large_models import (
    BLOCK_FP8,
    DEEPSEEK_R1,
    GPT_OSS_20B,
    QWEN3_5_27B,
    QWEN3_30B_A3B,
    SMALL_DEEPSEEK,
    check_config,
)
from tests.support.local import config, preflight, preflight_of

H100 = machine("H100")
HUGE = machine(("H100", {"memory_total": 2 << 40, "memory_free": 2 << 40}))


def count_parameters(model, auto_class=transformers.AutoModelForCausalLM):
    settings = transformers.CONFIG_MAPPING[model["model_type"]].from_dict(json.loads(json.dumps(model)))
    with torch.device("meta"):
        return auto_class.from_config(settings).num_parameters()


def report_on(folder, hardware, settings=None, model=None):
    if model:
        (folder / "config.json").write_text(json.dumps(model))
    whole_config = config(folder, settings)
    return check_report.as_dict(preflight_of(whole_config, hardware), whole_config)


@pytest.mark.parametrize(
    ("model", "per_token", "per_old_token", "per_state"),
    [
        (QWEN3_30B_A3B, 48 * 2 * 4 * 128 * 2, 48 * 2 * 4 * 128 * 2, 0),
        (GPT_OSS_20B, 24 * 2 * 8 * 64 * 2, 12 * 2 * 8 * 64 * 2, 0),
        (DEEPSEEK_R1, 61 * 576 * 2, 61 * 576 * 2, 0),
        (QWEN3_5_27B, 16 * 2 * 4 * 256 * 2, 16 * 2 * 4 * 256 * 2, 48 * (48 * 128 * 128 + 3 * 10240) * 4),
    ],
    ids=["experts", "windows", "latent", "recurrent"],
)
def test_weights_are_those_of_transformers_and_the_cache_is_of_the_true_kind(
    tmp_path, model, per_token, per_old_token, per_state
):
    (replica,) = check_config(model, tmp_path, HUGE).plan.replicas
    # A router's bias for the choice is no parameter in transformers.
    assert replica.weight_bytes == pytest.approx(2 * count_parameters(model), rel=1e-7)
    costs = (replica.bytes_per_token, replica.bytes_per_old_token, replica.bytes_per_state)
    assert costs == (per_token, per_old_token, per_state)
    assert 0.99 * replica.memory_budget - 4e9 < replica.weight_bytes + replica.cache_bytes < replica.memory_budget


def test_gpt_oss_has_the_size_of_its_files_but_for_wider_scales(tmp_path):
    quantised = GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}}
    (replica,) = check_config(quantised, tmp_path, H100).plan.replicas
    scales = 24 * 32 * 3 * 2880 * 2880 // 32  # one byte each in the files, and two once loaded
    assert replica.weight_bytes - scales == pytest.approx(13.76e9, rel=1e-3)


@pytest.mark.long
def test_r1_does_not_fit_on_eight_h100s_and_preflight_advances_meanwhile(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_R1 | {"quantization_config": BLOCK_FP8}))
    hardware = json.dumps(machine(*["H100"] * 8))
    progress = Progress()
    settings = config(tmp_path).model_dump_json()
    setup = Setup(config_json=settings, tokenizer_files=["unused"], hardware_json=hardware, check_only=True)
    (problem,) = check(setup, progress).problems
    # 671 GB of codes. Every row has its own copy of its blocks' scales, and some matrices are floats.
    assert "The whole model has 694.9 GB of weights, and its cache takes 70,272 bytes a token on every rank" in problem
    assert "It would take 11 such GPUs, all in one machine, or 13 for its whole context" in problem
    assert "model.quantize" not in problem
    assert progress.work > 11 + 13


def test_the_plan_tells_the_route_the_sizes_and_that_no_weights_were_checked(tmp_path):
    report = report_on(tmp_path, machine("H100", "H100"), {"shards.tensor_parallel": 2}, QWEN3_5_27B)
    text = check_report.as_text(report)
    assert "route        native" in text
    assert "53.8 GB on 2 shards" in text
    assert "a shard takes 32,768 bytes a token and 78 MB of recurrent state a sequence" in text
    assert "this plan is from the config alone" in text
    assert "names no dtype, so its floats are taken to be bfloat16" in text
    assert report["plan"]["weights_checked"] is False
    with_windows = check_report.as_text(report_on(tmp_path, H100, model=GPT_OSS_20B))
    assert "(24,576 once it has left the sliding window)" in with_windows


def test_the_float_type_and_a_file_of_quantisation_settings_are_read(tmp_path):
    (replica,) = check_config(LLAMA_1B | {"torch_dtype": "float16"}, tmp_path, H100).plan.replicas
    assert (replica.weight_dtype, replica.quantised) == ("float16", False)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert "the matrices are FP8 by tensor (112), floats (1)" in check_config(LLAMA_1B, tmp_path, H100).plan.notes


@pytest.mark.parametrize("setup", [{"check_only": True}, {}], ids=["check", "run"])
def test_without_a_hardware_file_a_config_alone_is_no_model(tmp_path, setup):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_1B))
    settings = config(tmp_path, {"shards.device": "cpu"})
    whole_setup = Setup(config_json=settings.model_dump_json(), tokenizer_files=["unused"], **setup)
    (problem,) = check(whole_setup, Progress()).problems
    assert "has no weight files" in problem


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors.index.json", "model.onnx"])
def test_a_download_without_its_weights_is_still_a_problem(tmp_path, name):
    (tmp_path / name).write_text("{}")
    (problem,) = check_config(LLAMA_1B, tmp_path, H100).problems
    assert "weight" in problem


def test_a_config_alone_gives_the_plan_of_its_checkpoint(tiny, tmp_path):
    real = preflight(tiny, hardware=H100)
    imagined = check_config(json.loads((tiny / "config.json").read_text()), tmp_path, H100)
    assert imagined.plan.replicas == real.plan.replicas
    assert report_on(tiny, H100)["plan"]["weights_checked"] is True


@pytest.mark.parametrize(
    ("model", "reason"), [(SMALL_DEEPSEEK, "latent attention"), (GPT_OSS_20B, "cannot add attention sinks")]
)
def test_back_ends_are_chosen_for_the_kind_of_attention(tmp_path, model, reason):
    (replica,) = check_config(model, tmp_path, HUGE).plan.replicas
    assert reason in replica.rejected["flash"]


@pytest.mark.long
def test_a_vision_tower_is_counted(tmp_path):
    tower = {"depth": 4, "hidden_size": 256, "num_heads": 4, "out_hidden_size": 512, "deepstack_visual_indexes": [1]}
    text = shape("qwen3_vl_text", 512, 1024, 2, 4, 2, 1000, 4096)
    model = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower}
    plan = check_config(model, tmp_path, H100).plan
    assert plan.replicas[0].weight_bytes == 2 * count_parameters(model, transformers.AutoModelForImageTextToText)
    assert any("the weights include the vision tower" in note for note in plan.notes)


@pytest.mark.long
def test_a_model_without_attention_is_planned_through_transformers(tmp_path):
    mamba = {"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "vocab_size": 50280}
    settings = {"shards.speculate": 4, "shards.prefix_cache_tokens": 1000}
    result = check_config(mamba, tmp_path, H100, settings)
    (replica,) = result.plan.replicas
    assert replica.weight_bytes == 2 * count_parameters(mamba)
    assert (replica.bytes_per_token, replica.prefix_cache_tokens, result.plan.draft_tokens) == (0, 0, 0)
    assert replica.bytes_per_state >= 24 * 1536 * 16 * 4
    text = check_report.as_text(report_on(tmp_path, H100, settings))
    assert "route        through transformers" in text
    assert "shards.speculate = 4 changes nothing" in text
    assert "shards.prefix_cache_tokens = 1000 changes nothing" in text
