"""What the planner makes of states, towers and stacked experts, and what it says when a model does not fit."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.model.imagined_catalog import imagine_catalog
from launcher.preflight.plan.make import begin_plan, plan_alone
from shard.architecture.families import read_spec
from shard.checkpoint.stored import StoredTensor
from shard_proto.v1.control_pb2 import VisionPlan
from tests.support.hardware import GIB, LLAMA_1B, LLAMA_8B, LLAMA_70B, machine, shape
from tests.support.large_models import BLOCK_FP8, QWEN3_5_27B, SMALL_DEEPSEEK
from tests.support.local import config

LONG_70B = LLAMA_70B | {"max_position_embeddings": 131072}


def cpu(memory):
    return {"cpu_builds": ["baseline"], "host_memory_available": memory}


def catalog_of(model):
    return imagine_catalog(read_spec(model), model)


def plan(model, hardware, settings=None, vision=None):
    catalog = catalog_of(model) if isinstance(model, dict) else model
    return plan_alone(begin_plan(config("a/b", settings), Hardware(**hardware), catalog, vision=vision))


def refusal(*arguments):
    with pytest.raises(StartError) as caught:
        plan(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(("model", "card"), [(LONG_70B, "L4"), (QWEN3_5_27B, "T4"), (SMALL_DEEPSEEK, "V100")])
def test_the_number_of_gpus_that_it_would_take_is_the_fewest_that_are_planned(model, card):
    message = refusal(model, machine(card))
    fewest = int(re.search(r"It would take (\d+) such GPUs", message)[1])
    (replica,) = plan(model, machine(*[card] * fewest)).replicas
    assert len(replica.devices) == fewest
    assert "does not fit" in refusal(model, machine(*[card] * (fewest - 1)))


def test_the_number_for_the_whole_context_is_the_fewest_that_hold_it():
    message = refusal(LONG_70B, machine("H100"))
    assert "It would take 2 such GPUs, or 3 for its whole context of 131,072 tokens" in message
    whole = {"model.max_context": 131072}
    assert plan(LONG_70B, machine(*["H100"] * 3), whole).max_context == 131072
    assert "It would take 3 such GPUs" in refusal(LONG_70B, machine("H100", "H100"), whole)


@pytest.mark.parametrize(
    ("model", "cards", "settings", "key"),
    [
        (LLAMA_8B, ["T4"], {}, "model.quantize"),
        (LLAMA_70B, ["V100", "V100"], {"model.quantize": "int8"}, "model.quantize"),
        (LONG_70B, ["H100", "H100"], {"model.max_context": 131072}, "model.max_context"),
        (LLAMA_8B, ["L4"], {"shards.cache_tokens": 10**6}, "shards.cache_tokens"),
        (LLAMA_8B, ["L4"], {"shards.max_batch_size": 2000}, "shards.max_batch_size"),
    ],
)
def test_every_advice_works(model, cards, settings, key):
    advice = dict(re.findall(r'It fits here with (\S+) = "?(\w+)', refusal(model, machine(*cards), settings)))
    assert key in advice
    for name, value in advice.items():
        assert plan(model, machine(*cards), settings | {name: value}).replicas


def test_the_mildest_rounding_is_advised_and_none_for_quantised_weights():
    assert 'It fits here with model.quantize = "int8"' in refusal(LLAMA_8B, machine("T4"))
    assert 'With model.quantize = "int4" it would take 2' in refusal(LLAMA_70B, machine("V100"))
    message = refusal(LLAMA_70B | {"quantization_config": BLOCK_FP8}, machine("V100"))
    assert "model.quantize" not in message
    assert "model.max_context" not in message


def test_settings_that_stand_in_the_way_are_named():
    four = machine(*["H100"] * 4)
    assert "shards.tensor_parallel allows only 1" in refusal(LLAMA_70B, four, {"shards.tensor_parallel": 1})
    assert "2 such GPUs for each replica" in refusal(LLAMA_70B, four, {"shards.replicas": 3})


@pytest.mark.parametrize(
    ("model", "card", "settings", "reason"),
    [
        (shape("llama", 8192, 28672, 80, 4, 4, 128256, 8192), "T4", {}, "its heads allow only 4 ranks"),
        (SMALL_DEEPSEEK, "L4", {"shards.cache_tokens": 300000}, "every rank holds the whole latent cache, of 21.1 GB"),
        (LLAMA_8B, ("T4", {"uuid": "MIG-a"}), {}, "they cannot be joined"),
        (
            replace(catalog_of(LLAMA_1B), spec=replace(read_spec(LLAMA_1B), via_transformers=True)),
            "T4",
            {"model.max_context": 131072, "shards.cache_tokens": 10**6},
            "it runs through transformers, on one rank",
        ),
    ],
)
def test_why_no_number_of_gpus_would_do(model, card, settings, reason):
    assert f"would hold it, since {reason}" in refusal(model, machine(card), settings)


def test_a_tower_is_on_the_first_rank_and_is_preloaded():
    two = {"shards.tensor_parallel": 2}
    without = plan(LLAMA_8B, machine("L4", "L4"), two, VisionPlan(refusal="it has no tower"))
    with_tower = plan(LLAMA_8B, machine("L4", "L4"), two, VisionPlan(weight_elements=GIB, workspace_elements=GIB // 2))
    assert (without.preload, with_tower.preload) == ("", "shard.vision.tower")
    (before,), (after,) = without.replicas, with_tower.replicas
    assert after.weight_bytes - before.weight_bytes == 2 * GIB
    assert after.total_weight_bytes - before.total_weight_bytes == 2 * GIB
    assert before.cache_bytes - after.cache_bytes == 3 * GIB


def test_recurrent_state_rules_out_drafts_and_limits_the_batch():
    roomy = cpu(70 * GIB)
    assert plan(LLAMA_1B, roomy).draft_tokens
    made = plan(QWEN3_5_27B, roomy)
    assert made.draft_tokens == 0
    assert not any("speculate" in warning for warning in made.warnings)
    assert any(re.match(r"the cache has \d+ recurrent states", note) for note in made.notes)
    asked = plan(QWEN3_5_27B, roomy, {"shards.speculate": 3})
    assert asked.draft_tokens == 0
    assert any(warning.startswith("shards.speculate = 3 changes nothing") for warning in asked.warnings)


def test_the_states_count_against_the_memory_of_a_cpu():
    (replica,) = plan(QWEN3_5_27B, cpu(70 * GIB)).replicas
    assert replica.weight_bytes + replica.cache_bytes < 70 * GIB
    assert "a few recurrent states" in refusal(QWEN3_5_27B, cpu(replica.weight_bytes + GIB))


@pytest.mark.parametrize("hardware", [cpu(16 * GIB), machine("L4")], ids=["cpu", "gpu"])
def test_a_model_without_a_paged_layer_keeps_its_whole_context(hardware):
    model = shape("qwen3_5_text", 1024, 2048, 3, 8, 2, 1000, 262144)
    catalog = catalog_of(model)
    assert not catalog.spec.attentions
    made = plan(catalog, hardware)
    (replica,) = made.replicas
    assert (made.max_context, replica.bytes_per_token) == (262144, 0)
    assert replica.cache_bytes >= made.max_batch_size * replica.bytes_per_state > 0


@pytest.mark.parametrize(("strides", "copies"), [((4096, 1), 1), ((1, 8192), 3)])
def test_replicas_on_a_cpu_each_copy_the_experts_that_are_stored_transposed(strides, copies):
    model = shape("qwen3_moe", 4096, 64, 1, 1, 1, 64, 512, head_dim=16, num_experts=8, moe_intermediate_size=4096)
    catalog = catalog_of(model)
    view = StoredTensor(Path(), "bfloat16", (4096, 4096), strides, 0)
    names = [f"model.layers.0.mlp.experts.{e}.{part}_proj.weight" for e in range(8) for part in ("gate", "up", "down")]
    catalog = replace(catalog, tensors=catalog.tensors | dict.fromkeys(names, view))
    message = refusal(catalog, cpu(GIB // 4), {"shards.replicas": 3})
    assert {1: "807 MB of weights", 3: "2.4 GB of weights"}[copies] in message
