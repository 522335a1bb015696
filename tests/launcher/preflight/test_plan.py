"""Every decision about devices, types, kernels and memory, on machines that are only described."""

import re

import pytest

from launcher.errors import StartError
from launcher.host import builds
from launcher.preflight.plan.cluster import plan_cluster
from shard.architecture.families import read_spec
from shard_kernels.selection import BACKENDS
from tests.support.hardware import CARDS, GIB, LLAMA_1B, LLAMA_8B, LLAMA_70B, ONE_OF_EACH_FAMILY, machine, plan, shape
from tests.support.local import config, preflight

BUSY = {"tenants": [{"pid": 7}], "memory_free": 18 * GIB}
NEWER = ["triton", "flash", "sdpa", "reference"]
OLDER = ["sdpa", "reference"]
# Per card: the torch builds that run on it, what dtype comes to, the type of arithmetic, and the back ends.
TABLE = {
    "P40": ("cu126", "float16", "float32", OLDER),
    "V100": ("cu126", "float16", "float16", OLDER),
    "T4": ("cu126 cu129 cu130", "float16", "float16", OLDER),
    **dict.fromkeys(("A100", "A10", "L4", "H100"), ("cu126 cu129 cu130", "bfloat16", "bfloat16", NEWER)),
    **dict.fromkeys(("B200", "RTX5090"), ("cu129 cu130", "bfloat16", "bfloat16", NEWER)),
}
# These cap their scores, or have sinks, a latent, or heads of 512.
BEYOND_FLASH = {"gemma2", "gemma4_text", "gemma4_unified_text", "gpt_oss", "deepseek_v3", "kimi_k2", "glm4_moe_lite"}
OVERFLOW_FLOAT16 = BEYOND_FLASH | {"gemma3_text", "glm4_moe"}


def devices(made):
    return [[int(uuid[4:]) for uuid in group.devices] for group in made.replicas]


def refusal(*arguments):
    with pytest.raises(StartError) as caught:
        plan(*arguments)
    assert caught.value.exit_code == 78
    return str(caught.value)


@pytest.mark.parametrize("card", CARDS)
def test_capabilities_against_families_and_torch_builds(card):
    working, *expected = TABLE[card]
    for build in ("cu126", "cu129", "cu130"):
        for family, model in ONE_OF_EACH_FAMILY.items():
            if build not in working:
                fitting = "cu126" if "cu126" in working else "cu130"
                assert f"Install torch's {fitting} build" in refusal(model, machine(card, build=build))
                continue
            dtype, compute, backends = expected
            if family in OVERFLOW_FLOAT16:
                dtype, compute = (
                    each.replace("float16", "float32") if backends == OLDER else each for each in (dtype, compute)
                )
            if family in BEYOND_FLASH:
                backends = [name for name in backends if name != "flash"]
            (group,) = plan(model, machine(card, build=build)).replicas
            assert (group.dtype, group.compute_dtype, group.backends) == (dtype, compute, backends), family
            assert set(group.rejected) == {"cpu", *NEWER} - set(backends)
            assert group.weight_dtype.endswith("16")
            assert group.weight_bytes + group.cache_bytes < CARDS[card][1] * GIB * 0.92


@pytest.mark.parametrize(
    ("facts", "settings", "model", "first", "reason"),
    [
        ({"torch_version": "2.11.0+cu126"}, {}, LLAMA_1B, "triton", "torch 2.13, found 2.11"),
        ({"torch_version": "2.11.0", "c_compiler": False}, {}, LLAMA_1B, "sdpa", "needs a C compiler"),
        ({}, {"model.dtype": "float32"}, LLAMA_1B, "sdpa", "found float32"),
        ({}, {}, shape("llama", 600, 900, 2, 6, 6, 1000, 2048), "sdpa", "found 100"),
    ],
)
def test_what_rules_a_back_end_out(facts, settings, model, first, reason):
    (group,) = plan(model, machine("A100", **facts), settings).replicas
    assert group.backends[0] == first
    assert any(reason in each for each in group.rejected.values())


@pytest.mark.parametrize("card", ["P40", "T4", "L4", "H100"])
def test_the_default_back_end_is_the_same_on_each_torch_and_has_small_pages(card):
    plans = [plan(LLAMA_1B, machine(card, torch_version=version)) for version in ("2.11.0", "2.13.0")]
    (default,) = {made.replicas[0].backends[0] for made in plans}
    assert BACKENDS[default].page_size == 16
    assert not any("slower back end" in warning for made in plans for warning in made.warnings)


def test_a_card_that_only_lacks_a_compiler_for_triton_is_told_so_once():
    warnings = plan(LLAMA_1B, machine("L4", "L4", c_compiler=False)).warnings
    assert [each for each in warnings if "triton" in each] == [
        "the slower back end flash is used, because triton needs a C compiler and Python.h; install gcc and python3-dev"
    ]


def test_on_a_p40_one_key_is_obeyed_and_an_impossible_choice_is_refused():
    p40s = machine(*["P40"] * 4)
    obeyed = plan(LLAMA_8B, p40s, {"shards.attention": "reference"})
    assert [group.backends for group in obeyed.replicas] == [["reference"]] * 4
    refused = refusal(LLAMA_8B, p40s, {"shards.attention": "flash"})
    assert "needs compute capability 8.0, found 6.1; these work: sdpa" in refused
    assert "bfloat16, which needs compute capability 8.0" in refusal(LLAMA_8B, p40s, {"model.dtype": "bfloat16"})


@pytest.mark.parametrize(
    ("model", "cards", "settings", "expected"),
    [
        (LLAMA_8B, ["A100"] * 3, {}, [[0], [1], [2]]),
        (LLAMA_8B, ["T4"] * 5, {}, [[0, 1], [2, 3]]),
        (LLAMA_70B, ["A100"] * 5, {}, [[0, 1], [2, 3]]),
        (LLAMA_70B, ["V100"] * 7, {}, [list(range(6))]),
        (LLAMA_8B, ["A100"] * 7, {"shards.tensor_parallel": 3}, [[0, 1, 2], [3, 4, 5]]),
        (LLAMA_8B, ["A100"] * 4, {"shards.replicas": 2}, [[0], [1]]),
        (LLAMA_8B, ["A100"] * 4, {"shards.gpus": [3, "gpu-1"]}, [[3], [1]]),
        (LLAMA_8B, ["A10", "L4", "A10", "L4"], {"shards.tensor_parallel": 2}, [[1, 3], [0, 2]]),
        (LLAMA_8B, [("A100", BUSY), "A100"], {}, [[1]]),
        (LLAMA_1B, [("A100", BUSY)], {}, [[0]]),
        (LLAMA_8B, [("A100", {"error": "GPU is lost"}), "A100", ("A100", {"compute_mode": "prohibited"})], {}, [[1]]),
        (LLAMA_8B, [("T4", {"distances": {"GPU-1": 50, "GPU-2": 0}}), "T4", "T4"], {}, [[0, 2]]),
    ],
)
def test_which_gpus_are_used(model, cards, settings, expected):
    assert devices(plan(model, machine(*cards), settings)) == expected


def test_each_group_follows_its_own_weakest_card():
    assert [group.backends[0] for group in plan(LLAMA_1B, machine("T4", "A100")).replicas] == ["triton", "sdpa"]
    (mixed,) = plan(LLAMA_8B, machine("T4", "A100"), {"shards.tensor_parallel": 2}).replicas
    assert (mixed.backends[0], mixed.dtype) == ("sdpa", "float16")
    assert mixed.memory_budget < 15 * GIB


@pytest.mark.parametrize(
    ("visible", "gpus", "expected"),
    [("2,0", "auto", [[2], [0]]), ("GPU-1", "auto", [[1]]), ("1,9,2", "auto", [[1]]), ("2,1", [1], [[1]])],
)
def test_cuda_visible_devices_is_honoured(visible, gpus, expected):
    hardware = machine(*["A100"] * 3, cuda_visible_devices=visible)
    assert devices(plan(LLAMA_8B, hardware, {"shards.gpus": gpus})) == expected


@pytest.mark.parametrize(
    ("hardware", "settings", "message"),
    [
        (machine("A100", torch_cuda=None), {}, "built for the CPU only. Install torch's cu130 build"),
        (
            machine("A100", build="cu130", driver_version="550.1"),
            {},
            "needs driver 580; found 550.1. Install torch's cu126",
        ),
        (machine("A100", driver_version="470.1"), {}, "Upgrade the driver to 580"),
        (machine(driver_error="mismatch"), {}, "GPU that cannot be used: mismatch"),
        (machine(("A100", {"error": "GPU is lost"})), {}, "does not answer: GPU is lost"),
        (machine(("A100", {**BUSY, "compute_mode": "exclusive_process"})), {}, "process 7 holds it"),
        (machine("A100", cuda_visible_devices="4"), {}, "CUDA_VISIBLE_DEVICES=4 names no GPU"),
        (machine("A100"), {"shards.gpus": [1]}, "shards.gpus names 1, but the visible GPUs are 0: A100"),
        (machine(), {"shards.device": "cuda"}, "no NVIDIA GPU is visible"),
        (machine("A100"), {"shards.tensor_parallel": 2}, "need 2 GPUs, but 1 are usable"),
        (
            machine("T4"),
            {},
            "each needs 16.1 GB of weights + 2.1 GB of workspace + 67 MB to cache 512 tokens = 18.2 GB",
        ),
        (machine(("T4", {"uuid": "MIG-a"}), ("T4", {"uuid": "MIG-b"})), {"shards.tensor_parallel": 2}, "MIG instances"),
        (machine(cgroup_memory_limit=8 * GIB), {}, "but the cgroup limit is 8.6 GB"),
    ],
)
def test_a_gpu_that_cannot_serve_is_refused_and_never_traded_for_the_cpu(hardware, settings, message):
    assert message in refusal(LLAMA_8B, hardware, settings)


def test_the_cpu_is_used_when_asked_for_or_when_no_gpu_is_visible():
    assert plan(LLAMA_1B, machine("A100", driver_error="x"), {"shards.device": "cpu"}).device == "cpu"
    made = plan(LLAMA_1B, machine("A100", cuda_visible_devices=""), {"shards.replicas": 2, "shards.tensor_parallel": 3})
    assert (made.device, made.threads) == ("cpu", 5)


def test_all_problems_come_at_once():
    settings = {"model.max_context": 10**6, "shards.tensor_parallel": 33, "shards.cpu_isa": "neon"}
    assert len(refusal(LLAMA_8B, machine("P40", build="cu130"), settings).splitlines()) == 4


def test_a_context_that_does_not_fit_shrinks_loudly_unless_it_was_asked_for():
    long = {**LLAMA_8B, "max_position_embeddings": 131072}
    made = plan(long, machine("L4"))
    assert 8192 < made.max_context < made.replicas[0].cache_tokens
    assert f"the context is {made.max_context} tokens, not the model's 131072" in made.warnings[0]
    assert "to cache 131072 tokens" in refusal(long, machine("L4"), {"model.max_context": 131072})


def test_a_small_dev_shm_is_named():
    assert "--shm-size" in plan(LLAMA_8B, machine("T4", "T4", shm_free=64 << 20)).warnings[0]


@pytest.mark.parametrize(
    ("output", "build"),
    [
        ("580.1, 9.0", "default\n"),
        ("580.1, 6.1", "cu126\n"),
        ("550.1, 8.9", "cu126\n"),
        ("575.1, 12.0", "cu129\n"),
        ("No devices", ""),
    ],
)
def test_make_picks_the_torch_build_from_nvidia_smi(tmp_path, monkeypatch, capsys, output, build):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    builds.main()
    assert capsys.readouterr().out == build


@pytest.mark.parametrize(
    ("nodes", "settings", "bundle", "replicas"),
    [
        ([{"CPU": 4}, {"GPU": 4}, {"GPU": 8}], {}, {"GPU": 4}, 3),
        ([{"GPU": 4}, {"GPU": 3}], {"shards.tensor_parallel": 2}, {"GPU": 2}, 3),
        ([{}, {"CPU": 8}, {"CPU": 12}], {}, {"CPU": 8}, 2),
        ([{"CPU": 8, "GPU": 1}], {"shards.device": "cpu", "shards.threads": 2}, {"CPU": 2}, 4),
        ([{"CPU": 2}], {"shards.device": "cuda", "shards.replicas": 2}, {"GPU": 1}, 2),
    ],
)
def test_a_cluster_gets_whole_replicas_on_each_node(nodes, settings, bundle, replicas):
    planned = plan_cluster(config("a/b", settings), read_spec(LLAMA_8B), nodes)
    assert (dict(planned.bundle), len(planned.replicas)) == (bundle, replicas)


def test_no_replica_spans_nodes():
    with pytest.raises(StartError, match="no node of the Ray cluster has 8 GPUs"):
        plan_cluster(config("a/b", {"shards.tensor_parallel": 8}), read_spec(LLAMA_8B), [{"GPU": 4}] * 2)


def test_a_retired_gpu_is_passed_over_and_one_that_the_config_names_is_a_problem(tiny):
    retired = {"GPU-0": "Xid 79"}
    planned = preflight(tiny, hardware=machine("L4", "L4"), retired_gpus=retired).plan
    assert [list(replica.devices) for replica in planned.replicas] == [["GPU-1"]]
    (problem,) = preflight(tiny, {"shards.gpus": "0"}, machine("L4", "L4"), retired_gpus=retired).problems
    assert "was retired after Xid 79; reset it, and restart the launcher" in problem


@pytest.mark.parametrize(("family", "is_copied"), [("llama", False), ("gpt2", True)])
def test_replicas_on_a_cpu_share_only_the_weights_that_are_read_in_place(family, is_copied):
    def weights(replicas):
        short = {"gpus": [], "cpu_builds": ["baseline"], "host_memory_available": GIB // 4}
        message = refusal(ONE_OF_EACH_FAMILY[family], short, {"shards.replicas": replicas})
        return re.search(r"(\S+ .B) of weights", message)[1]

    assert (weights(3) != weights(1)) == is_copied
