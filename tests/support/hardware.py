"""Machines and models that are not here, as the planner sees them."""

import platform
from pathlib import Path

from launcher.host import cpu
from launcher.host.builds import BUILDS
from launcher.host.hardware import Hardware
from launcher.preflight.plan.make import begin_plan, plan_alone
from shard.architecture.catalog import Catalog
from shard.architecture.families import FAMILIES, read_spec
from shard.architecture.tensors import expected_tensors
from shard.checkpoint.stored import StoredTensor
from shard_kernels.selection import supported_instruction_sets
from tests.support.local import config

ISAS = supported_instruction_sets(platform.machine(), cpu.describe()[1])  # of this machine, best first
GIB = 1 << 30
CARDS = {
    "P40": ("6.1", 24),
    "V100": ("7.0", 32),
    "T4": ("7.5", 15),
    "A100": ("8.0", 80),
    "A10": ("8.6", 22.5),
    "L4": ("8.9", 22.5),
    "H100": ("9.0", 79),
    "B200": ("10.0", 179),
    "RTX5090": ("12.0", 32),
}


def shape(model_type, hidden, mlp, layers, heads, kv_heads, vocab, positions, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": model_type, **sizes, **heads, "max_position_embeddings": positions, **more}


LLAMA_1B = shape("llama", 2048, 8192, 16, 32, 8, 128256, 131072, tie_word_embeddings=True)
LLAMA_8B = shape("llama", 4096, 14336, 32, 32, 8, 128256, 8192)
LLAMA_70B = shape("llama", 8192, 28672, 80, 64, 8, 128256, 8192)
GEMMA2_9B = shape("gemma2", 3584, 14336, 42, 16, 8, 256000, 8192, head_dim=256)
INTERNVL2_26B = {
    "model_type": "internvl_chat",
    "template": "internlm2-chat",
    "llm_config": shape("internlm2", 6144, 16384, 48, 48, 8, 92553, 32768, bias=False, rope_theta=1e6),
    "vision_config": {"hidden_size": 3200, "num_hidden_layers": 45, "num_attention_heads": 25, "image_size": 448},
}
_GPT2 = {"n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}
CODESHELL_7B = {
    "model_type": "kclgpt",
    "n_embd": 4096,
    "n_head": 32,
    "n_layer": 42,
    "n_inner": 16384,
    "n_positions": 8192,
    "vocab_size": 70144,
    "group_query_attention": True,
    "num_query_groups": 8,
    "position_embedding_type": "rope",
}
_EXPERTS = {"num_local_experts": 8, "n_routed_experts": 8, "moe_intermediate_size": 256, "n_group": 1, "topk_group": 1}
_FOUR_LAYERS = {"num_hidden_layers": 4, "n_layer": 4}
ONE_OF_EACH_FAMILY = {name: {**LLAMA_1B, **_GPT2, **_EXPERTS, **_FOUR_LAYERS, "model_type": name} for name in FAMILIES}


def machine(*cards, build="cu126", **facts):
    """A card is a name, or a name and what differs about it."""
    gpus = []
    for index, card in enumerate(cards):
        name, changes = (card, {}) if isinstance(card, str) else card
        total = int(CARDS[name][1] * GIB)
        gpu = {"uuid": f"GPU-{index}", "name": name, "compute_capability": CARDS[name][0], "memory_total": total}
        gpus.append({**gpu, "memory_free": total - GIB // 4, **changes})
    (architectures,) = [each.architectures for each in BUILDS if each.name == build]
    torch = {"torch_version": "2.13.0", "torch_cuda": f"{build[2:4]}.{build[4]}", "torch_arch_list": architectures}
    return {"gpus": gpus, "driver_version": "580.65.06", "triton": True, "c_compiler": True, **torch, **facts}


def tensor_shapes(settings):
    return {name: each.shape for name, each in expected_tensors(read_spec(settings), {}).items()}


def plan(model, hardware, settings=None, dtype="bfloat16"):
    tensors = {
        name: StoredTensor(Path(), dtype, size, (size[-1], 1)[-len(size) :], 0)
        for name, size in tensor_shapes(model).items()
    }
    host = {"cpu_cores": 32, "host_memory": 64 * GIB, "host_memory_available": 64 * GIB}
    catalog = Catalog(read_spec(model), tensors)
    return plan_alone(begin_plan(config("a/b", settings), Hardware(**host | hardware), catalog))
