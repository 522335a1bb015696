"""Plans for models that are far too large for this machine, from their headers alone."""

import json
import math
import os
import re
import shutil
import struct

import pytest

from tests.support import hardware, vision
from tests.support.local import preflight


def header_only(settings, folder, tiny):
    """Writes a checkpoint whose weights are a sparse file of the true size, and returns its number of parameters."""
    header = {}
    end = 0
    for name, shape in hardware.tensor_shapes(settings).items():
        start = end
        end += 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.copy(tiny / "tokenizer.json", folder)
    return end // 2


def outline(plan):
    replica = plan.replicas[0]
    return {
        "compute": replica.compute_dtype,
        "weights": replica.weight_dtype,
        "backend": replica.backends[0],
        "replicas": len(plan.replicas),
        "ranks": len(replica.devices),
    }


@pytest.mark.parametrize(
    ("settings", "parameters", "on_v100", "on_l4s"),
    [
        (
            hardware.GEMMA2_9B,
            9_241_705_984,
            {"compute": "float32", "weights": "bfloat16", "backend": "sdpa", "replicas": 1, "ranks": 1},
            {"compute": "bfloat16", "weights": "bfloat16", "backend": "triton", "replicas": 1, "ranks": 2},
        ),
        (
            hardware.CODESHELL_7B,
            7.69e9,
            {"compute": "float16", "weights": "float16", "backend": "sdpa", "replicas": 1, "ranks": 1},
            {"compute": "bfloat16", "weights": "bfloat16", "backend": "triton", "replicas": 2, "ranks": 1},
        ),
    ],
)
def test_large_models_get_sensible_plans_from_headers_alone(tmp_path, tiny, settings, parameters, on_v100, on_l4s):
    assert header_only(settings, tmp_path, tiny) == pytest.approx(parameters, rel=1e-3)
    for cards, expected in ((["V100"], on_v100), (["L4", "L4"], on_l4s)):
        plan = preflight(tmp_path, hardware=hardware.machine(*cards)).plan
        assert outline(plan) == expected
        assert plan.max_context == 8192
        assert plan.replicas[0].cache_tokens >= 8192


def test_internvl2_26b_is_refused_for_two_l4s_and_planned_for_four(tmp_path, tiny):
    two_l4s = hardware.machine("L4", "L4")
    four_l4s = hardware.machine("L4", "L4", "L4", "L4")
    assert header_only(hardware.INTERNVL2_26B, tmp_path, tiny) == pytest.approx(25.51e9, rel=1e-3)
    assert "the tokenizer lacks <IMG_CONTEXT>" in preflight(tmp_path, hardware=four_l4s).problems[0]

    vision.add_tokens(tmp_path, "<IMG_CONTEXT>", "<img>", "</img>")
    (problem,) = preflight(tmp_path, hardware=two_l4s).problems
    too_large = r"does not fit on 2 GPUs: each needs 25\.\d GB of weights \+ .* of workspace \+ .* offers"
    assert re.search(too_large, problem)

    for ranks in ("auto", 4):
        (replica,) = preflight(tmp_path, {"shards.tensor_parallel": ranks}, four_l4s).plan.replicas
        assert replica.weight_bytes == pytest.approx(51e9 / len(replica.devices), rel=0.06)
        assert replica.cache_tokens >= 8192
