"""What preflight says about a quantised checkpoint that it cannot serve."""

import pytest
import torch

from launcher.preflight.model.identify import identify_model
from shard.checkpoint.errors import CheckpointError
from tests.support import checkpoints
from tests.support.formats import quantised
from tests.support.formats.quantised import WRITERS
from tests.support.local import Local, preflight

DOWN = "model.layers.1.mlp.down_proj"


def changed(name, **settings):
    return WRITERS[name].settings | settings


def refusal(folder):
    result = preflight(folder)
    assert result.exit_code == 78
    return "\n".join(result.problems)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        (changed("awq", version="GEMV"), "AWQ in its gemv layout"),
        (changed("awq", version="marlin"), "AWQ in its marlin layout"),
        (changed("awq", bits=3), "AWQ at 3 bits"),
        (changed("gptq", checkpoint_format="marlin"), "GPTQ in the marlin layout"),
        (changed("gptq", group_size=8), "GPTQ in groups of 8"),
        (changed("gptq", dynamic={"+:.*up_proj": {"bits": 7}}), "GPTQ at 7 bits"),
        (changed("auto-round", data_type="mx_fp"), "AutoRound's mx_fp"),
        (changed("ct int4", format="marlin-24"), "layout marlin-24"),
        (changed("ct int4", sparsity_config={"format": "sparse-24-bitmask"}), "sparse layout sparse-24-bitmask"),
        (changed("ct int4", transform_config={"config_groups": {"R1": {}}}), "transforms"),
        (quantised.fp8("channel", symmetric=False).settings, "FP8 with zero points"),
        (changed("fp8 by block", fmt="e5m2"), "FP8 of the type e5m2"),
        (changed("modelopt fp8", quant_algo="W4A16_AWQ"), "ModelOpt's W4A16_AWQ"),
    ],
)
def test_an_unsupported_variant_is_refused_by_config_json_alone(floats, tmp_path, settings, reason):
    (tmp_path / "config.json").write_bytes((floats / "config.json").read_bytes())
    checkpoints.edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match=f"quantised with .*{reason}.*not supported.*model.quantize"):
        identify_model(tmp_path, ["config.json", "model.safetensors"], interpreter=None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("awq", 'quantization_config = "awq", which should be an object'),
        (changed("gptq", bits="4"), 'bits = "4", which should be a positive integer'),
        (changed("fp8 by block", weight_block_size=[128]), "weight_block_size = [128], which should be two positive"),
        (changed("ct int4", config_groups=["a"]), "which should be an object"),
    ],
)
def test_malformed_settings_are_named(floats, tmp_path, settings, message):
    checkpoints.edit_json(checkpoints.copy(floats, tmp_path) / "config.json", quantization_config=settings)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", changed("awq", group_size=32), "down_proj.scales has shape [7, 192], but config.json calls for [14,"),
        ("gptq", changed("gptq", bits=8), "down_proj.qweight has shape [56, 192], but config.json calls for [112,"),
        ("gptq", changed("awq"), "down_proj.qweight has shape [56, 192], but config.json calls for [448, 24]"),
        ("gptq", changed("gptq", checkpoint_format="gptq_v2"), 'of v1; set checkpoint_format to "gptq"'),
        ("ct int4 with zeros", changed("ct int4"), "calls for symmetric weights, but tensor model.layers.0"),
        ("ct int4", changed("ct int4 with zeros"), "down_proj.weight_zero_point is missing"),
        ("fp8 by block", changed("fp8 by block", weight_block_size=[64, 64]), "weight_scale_inv has shape [2, 4]"),
        ("awq", ..., "are quantised, but config.json has no quantization_config"),
        ("ct fp8 by channel", ..., "are quantised, but config.json has no quantization_config"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(floats, tmp_path, name, settings, message):
    folder, _ = quantised.write(floats, tmp_path, WRITERS[name])
    checkpoints.edit_json(folder / "config.json", quantization_config=settings)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "harm", "message"),
    [
        ("awq", ".scales", None, "is missing"),
        ("gptq act-order", ".g_idx", None, "is missing"),
        ("fp8 by block", ".weight_scale_inv", None, "is missing"),
        ("ct nvfp4", ".weight_global_scale", None, "is missing"),
        ("gptq", ".g_idx", lambda groups: groups + 1, "names group 7, but the scales have only groups 0 to 6"),
        ("gptq", ".g_idx", lambda groups: groups - 1, "names group -1"),
        ("gptq", ".g_idx", lambda groups: groups[1:], "has shape [447], but config.json calls for [448]"),
        ("ct int4", ".weight_scale", lambda scales: scales.T, "has shape [7, 192], but config.json calls for [192, 7]"),
        ("fp8 by tensor", ".weight_scale", lambda scale: scale.expand(3), "has shape [3]"),
        ("fp8 by tensor", ".weight", lambda codes: codes.view(torch.float8_e5m2), "has type F8_E5M2"),
        ("fp8 by tensor", ".weight", lambda codes: codes.bfloat16(), "has type bfloat16, but config.json calls for fl"),
    ],
)
def test_a_damaged_module_is_named(floats, tmp_path, name, suffix, harm, message):
    def change(tensors):
        tensor = tensors.pop(DOWN + suffix)
        return tensors | ({DOWN + suffix: harm(tensor)} if harm else {})

    folder, _ = quantised.write(floats, tmp_path, WRITERS[name])
    assert f"tensor {DOWN}{suffix} {message}" in refusal(checkpoints.edit_tensors(folder, change))


def test_scales_of_activations_that_the_weights_depend_on_are_not_ignored(floats, tmp_path):
    folder, _ = quantised.write(floats, tmp_path, WRITERS["awq"])
    checkpoints.edit_tensors(folder, lambda all: all | {"model.layers.0.mlp.act.scales": torch.ones(448)})
    assert "scales its activations by tensors such as model.layers.0.mlp.act.scales" in refusal(folder)


def test_zero_points_beyond_those_that_preflight_samples_are_not_ignored(floats, tmp_path):
    def change(tensors):
        tensors[".qzeros"][-1, -1] = 0
        return tensors

    folder, _ = quantised.write(floats, tmp_path, quantised.gptq(8, 32, symmetric=True).changed(change), "lm_head")
    with pytest.raises(CheckpointError, match=r"lm_head\.qzeros holds other zero points; set sym to false"):
        Local(folder)


@pytest.mark.long
@pytest.mark.parametrize(("name", "suffix"), [("fp8 by tensor", ".weight"), ("modelopt nvfp4", ".weight_scale")])
@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_an_fp8_nan_is_not_served_as_a_number(floats, tmp_path, name, suffix, nan):
    def change(tensors):
        tensors[DOWN + suffix].view(torch.uint8)[-1, -1] = nan
        return tensors

    folder, _ = quantised.write(floats, tmp_path, WRITERS[name])
    with pytest.raises(CheckpointError, match=f"the weights of {DOWN} include NaN"):
        Local(checkpoints.edit_tensors(folder, change))


@pytest.mark.long
def test_floats_are_not_advised_where_they_would_be_refused_too(floats, tmp_path):
    (checkpoints.copy(floats, tmp_path) / "config.json").unlink()
    checkpoints.edit_json(tmp_path / "config.json", model_type="t5", quantization_config=changed("awq"))
    problem = refusal(tmp_path)
    assert "it is an encoder-decoder" in problem
    assert "version of the model" not in problem
