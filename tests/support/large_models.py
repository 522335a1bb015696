"""Configs with the sizes of published models, and plans made from those alone."""

import json

from tests.support.hardware import shape
from tests.support.local import preflight

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK_R1 = shape(
    "deepseek_v3", 7168, 18432, 61, 128, 128, 129280, 163840, n_routed_experts=256, moe_intermediate_size=2048
)
QWEN3_30B_A3B = shape(
    "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960, head_dim=128, num_experts=128, moe_intermediate_size=768
)
QWEN3_5_27B = shape("qwen3_5_text", 5120, 17408, 64, 24, 4, 248320, 262144, linear_num_value_heads=48)
GPT_OSS_20B = shape("gpt_oss", 2880, 2880, 24, 64, 8, 201088, 131072, num_local_experts=32)
# Its attention is R1's, and it is quick to plan.
SMALL_DEEPSEEK = DEEPSEEK_R1 | {"n_routed_experts": 16, "num_attention_heads": 16, "num_key_value_heads": 16}


def check_config(model, folder, hardware, settings=None):
    """What `launcher check --hardware` finds for a folder with only this config.json."""
    (folder / "config.json").write_text(json.dumps(model))
    return preflight(folder, settings, hardware)
