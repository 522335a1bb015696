"""Quantised copies of a checkpoint, packed by each format's own library, and their twins.

A twin has, as float32, what that library's own reader makes of the packed tensors.
"""

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file

from tests.support import checkpoints

# The libraries need multiples of 32. Three ranks cut these sizes inside groups of 64, and blocks of 128 end short.
SHAPE = {"hidden_size": 192, "intermediate_size": 448, "vocab_size": 1056}
LAYERS = r"layers\.\d+\.(self_attn|attention|mlp|feed_forward)\.\w+$"


@dataclass(frozen=True)
class Writer:
    settings: dict  # the quantization_config
    pack: Callable  # from a matrix to its tensors by suffix, and its twin

    def changed(self, change=lambda tensors: tensors, **settings):
        """`change` takes a module's tensors and returns new ones."""

        def pack(weight):
            tensors, twin = self.pack(weight)
            return change(tensors), twin

        return Writer(self.settings | settings, pack)


def write(source, folder, writer, modules=LAYERS, others=None):
    """Returns the copy and its twin. `others` has a writer for each further pattern, which goes first."""
    torch.manual_seed(0)
    writers = {**(others or {}), modules: writer}
    packed = {}
    floats = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module = name.removesuffix(".weight")
        chosen = next((each for pattern, each in writers.items() if re.search(pattern, module)), None)
        if chosen is None or tensor.ndim != 2:
            packed[name] = tensor
            floats[name] = tensor.float()
            continue
        parts, floats[name] = chosen.pack(tensor.float())
        assert (floats[name] - tensor).norm() < tensor.float().norm()
        packed |= {module + suffix: part for suffix, part in parts.items()}
    copy = checkpoints.edit_tensors(checkpoints.copy(source, folder / "quantised"), lambda _: packed)
    checkpoints.edit_json(copy / "config.json", quantization_config=writer.settings)
    return copy, checkpoints.edit_tensors(checkpoints.copy(source, folder / "twin"), lambda _: floats)


def take_settings(folder):
    """Out of config.json, so that a test can put them elsewhere."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    checkpoints.edit_json(folder / "config.json", quantization_config=...)
    return settings


def _extremes(weight, rows, group):
    """The least and the greatest weight of each rectangle, with 0 among them."""
    size = (rows or weight.shape[0], group or weight.shape[1])
    greatest = torch.nn.functional.max_pool2d(torch.stack([-weight, weight]), size, ceil_mode=True).clamp(min=0)
    return -greatest[0], greatest[1]


def _integer_grid(weight, bits, group, symmetric, least_zero=0):
    least, greatest = _extremes(weight, 1, max(group, 0))
    top = 2**bits - 1
    if symmetric:
        scales = (torch.maximum(-least, greatest) * 2 / top).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((greatest - least) / top).half().float()
    zeros = (-least / scales).round()
    zeros[::7, 0] = least_zero  # the ends of the range are where an offset goes wrong
    zeros[3::50, -1] = top
    return scales, zeros.clamp(least_zero, top)


def _as_module(weight):
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    module.weight.data = weight
    return module


def awq(group=64):
    def pack(weight):
        from auto_round.export.export_to_awq import utils

        scales, zeros = (each.T.contiguous() for each in _integer_grid(weight, 4, group, symmetric=False))
        layer = utils.WQLinear_GEMM.from_linear(_as_module(weight), 4, group, scales=scales, zeros=zeros, device="cpu")
        twin = utils.dequantize_gemm(layer.qweight, layer.qzeros, scales, 4, group).T
        return {f".{name}": getattr(layer, name) for name in ("qweight", "qzeros", "scales")}, twin

    return Writer({"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, pack)


def gptq(bits=4, group=64, symmetric=False, version=1, act_order=False):
    def pack(weight):
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        outputs, inputs = weight.shape
        layer = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear(bits, group, inputs, outputs, False)
        scales, zeros = _integer_grid(weight, bits, group, symmetric, least_zero=2 - version)
        layer.device = "cpu"
        with warnings.catch_warnings(action="ignore"):
            layer.pack(_as_module(weight), scales, zeros, device="cpu")
        tensors = {f".{name}": getattr(layer, name) for name in ("qweight", "qzeros", "scales")}

        # The library's reader knows neither a short last group nor act-order, so it only confirms the codes.
        groups = torch.arange(inputs) // layer.group_size
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
        if inputs % layer.group_size == 0:
            layer.scales = layer.scales.float()
            assert torch.equal(layer(torch.eye(inputs)).T, (codes - zeros[:, groups]) * scales[:, groups])
        if act_order:  # the same codes under shuffled groups are as good a matrix
            groups = groups[torch.randperm(inputs)]
        return tensors | {".g_idx": groups.int()}, (codes - zeros[:, groups]) * scales[:, groups]

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    return Writer(settings | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, pack)


def auto_round(writer, packing):
    """Only the name of the packing tells its layout."""
    settings = {key: value for key, value in writer.settings.items() if key in ("bits", "group_size", "sym")}
    return Writer(settings | {"quant_method": "auto-round", "packing_format": packing}, writer.pack)


def compressed(layout, scales_in=torch.float32, **arguments):
    """`arguments` are those of compressed-tensors' weights. Scales in float are stored as `scales_in`."""

    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, utils

        args = QuantizationArgs(**arguments)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
        rectangle = args.block_structure or (int(args.strategy != "tensor"), args.group_size)
        scale, zero = utils.calculate_qparams(*_extremes(weight, *rectangle), args, state.get("weight_global_scale"))
        if args.strategy == "tensor":
            scale = scale.flatten()
            zero = zero.flatten()
        has_float_scales = args.strategy != "tensor_group" and not layout.startswith("mx")
        if has_float_scales:
            scale = scale.to(scales_in).float()
        codec = BaseCompressor.get_value_from_registry(layout)
        tensors = codec.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        if args.strategy == "tensor_group":  # `decompress` would round to bfloat16
            values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
            scales = tensors["weight_scale"].float()
            twin = dequantize(values, scales, args=args, global_scale=state["weight_global_scale"])
        else:
            twin = codec.decompress(tensors, scheme)["weight"].float()
        if has_float_scales:
            tensors["weight_scale"] = tensors["weight_scale"].to(scales_in)
        return {f".{name}": tensor for name, tensor in tensors.items()}, twin

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    return Writer({"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, pack)


def integers(layout, bits, strategy, **arguments):
    return compressed(layout, num_bits=bits, type="int", strategy=strategy, **arguments)


def fp8(strategy, **arguments):
    return compressed("float-quantized", num_bits=8, type="float", strategy=strategy, **arguments)


def relabelled(writer, change, **settings):
    """For the formats that have the bytes of compressed-tensors under other names."""
    return replace(writer.changed(change), settings=settings)


def _with_act_order(writer):
    """compressed-tensors no longer writes it. Its twin is that of the same codes under shuffled groups."""

    def pack(weight):
        tensors, twin = writer.pack(weight)
        scales = tensors[".weight_scale"]
        in_order = torch.arange(weight.shape[1]) * scales.shape[1] // weight.shape[1]
        groups = in_order[torch.randperm(len(in_order))]
        return tensors | {".weight_g_idx": groups.int()}, twin / scales[:, in_order] * scales[:, groups]

    return Writer(writer.settings, pack)


def _with_exponents(writer, dtype=torch.float8_e8m0fnu):
    """Block scales as ue8m0: each is rounded to a power of two."""
    rows, columns = writer.settings["weight_block_size"]

    def pack(weight):
        tensors, twin = writer.pack(weight)
        scales = tensors[".weight_scale_inv"]
        exponents = scales.log2().round()
        ratios = (exponents.exp2() / scales).repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        stored = {".weight_scale_inv": exponents.exp2().to(dtype)}
        return tensors | stored, twin * ratios[: weight.shape[0], : weight.shape[1]]

    return Writer(writer.settings | {"scale_fmt": "ue8m0"}, pack)


def _as_inverse(tensors):
    return {".weight": tensors[".weight"], ".weight_scale_inv": tensors[".weight_scale"].squeeze()}


def _as_blocks_of_fp8(tensors):
    return {".weight": tensors[".weight"], ".weight_scale_inv": tensors[".weight_scale"]}


def _as_static(tensors):
    return tensors | {".weight_scale": tensors[".weight_scale"].squeeze(), ".input_scale": torch.tensor(0.02)}


def _as_modelopt(tensors):
    return {
        ".weight": tensors[".weight_packed"],
        ".weight_scale": tensors[".weight_scale"],
        ".weight_scale_2": 1 / tensors[".weight_global_scale"].squeeze(),
        ".input_scale": torch.tensor(0.02),
    }


def _as_mx_blocks(tensors):
    return {"_blocks": tensors[".weight_packed"].unflatten(1, (-1, 16)), "_scales": tensors[".weight_scale"]}


def _as_deepseek_v4(tensors):
    if ".weight_packed" in tensors:
        scales = tensors[".weight_scale"].view(torch.float8_e8m0fnu)
        return {".weight": tensors[".weight_packed"].view(torch.int8), ".scale": scales}
    return {".weight": tensors[".weight"], ".scale": tensors[".weight_scale_inv"]}


def fp8_by_block(block, powers_of_two=False):
    """DeepSeek V3.2 stores its powers of two as float32."""
    writer = fp8("block", block_structure=block)
    writer = relabelled(writer, _as_blocks_of_fp8, quant_method="fp8", weight_block_size=block)
    return _with_exponents(writer, torch.float32) if powers_of_two else writer


def fp8_by_tensor(activation_scheme):
    """As Mistral stores it."""

    def change(tensors):
        static = {".activation_scale": torch.tensor(0.02, dtype=torch.bfloat16)}
        return _as_inverse(tensors) | (static if activation_scheme == "static" else {})

    writer = fp8("tensor", scales_in=torch.bfloat16)
    return relabelled(writer, change, quant_method="fp8", weight_block_size=None, activation_scheme=activation_scheme)


_FP4 = {"num_bits": 4, "type": "float"}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_INT4 = integers("pack-quantized", 4, "group", group_size=64)
_NVFP4 = compressed(
    "nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"
)
_MXFP4 = compressed("mxfp4-pack-quantized", **_FP4, **_MX)
_FP8_BLOCKS = fp8("block", block_structure=[128, 128])
_FP8_BY_BLOCK = fp8_by_block([128, 128])

# For its dense matrices, and for its experts.
DEEPSEEK_V4 = (_with_exponents(_FP8_BY_BLOCK).changed(_as_deepseek_v4), _MXFP4.changed(_as_deepseek_v4))

WRITERS = {
    "awq": awq(),
    "gptq": gptq(symmetric=True),
    "gptq with zeros": gptq(group=128),
    "gptq v2": gptq(version=2),
    "gptq act-order": gptq(act_order=True),
    "gptq by row": gptq(group=-1),
    "gptq 2-bit": gptq(bits=2, group=32),
    "gptq 3-bit": gptq(bits=3),
    "gptq 8-bit": gptq(bits=8),
    "auto-round": auto_round(gptq(version=2), "auto_round"),
    "auto-round as gptq": auto_round(gptq(), "auto_round:auto_gptq"),
    "auto-round as gptq v2": auto_round(gptq(version=2), "auto_round:gptqmodel"),
    "auto-round as awq": auto_round(awq(), "auto_round:auto_awq"),
    "ct int4": _INT4,
    "ct int4 with zeros": integers("pack-quantized", 4, "group", group_size=64, symmetric=False),
    "ct int4 act-order": _with_act_order(_INT4),
    "ct int6": integers("pack-quantized", 6, "group", group_size=32, symmetric=False),
    "ct int8 packed": integers("pack-quantized", 8, "channel"),
    "ct int8 packed with zeros": integers("pack-quantized", 8, "group", group_size=64, symmetric=False),
    "ct int8": integers("int-quantized", 8, "channel"),
    "ct int8 with zeros": integers("int-quantized", 8, "tensor", symmetric=False),
    "ct int4 in bytes": integers("int-quantized", 4, "group", group_size=64),
    "ct fp8 by tensor": fp8("tensor"),
    "ct fp8 by channel": fp8("channel"),
    "ct fp8 by group": fp8("group", group_size=64),
    "ct fp8 by block": _FP8_BLOCKS,
    "ct mxfp8": compressed("mxfp8-quantized", num_bits=8, type="float", **_MX),
    "ct nvfp4": _NVFP4,
    "ct mxfp4": _MXFP4,
    "fp8 by block": _FP8_BY_BLOCK,
    "fp8 ue8m0": _with_exponents(_FP8_BY_BLOCK),
    "fp8 by tensor": relabelled(fp8("tensor"), _as_static, quant_method="fp8", activation_scheme="static"),
    "fp8 by tensor, inverse": relabelled(fp8("tensor"), _as_inverse, quant_method="fp8", weight_block_size=None),
    "modelopt fp8": relabelled(fp8("tensor"), _as_static, quant_method="modelopt", quant_algo="FP8"),
    "modelopt fp8 by row": relabelled(
        fp8("channel"), _as_static, quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"
    ),
    "modelopt nvfp4": relabelled(_NVFP4, _as_modelopt, quant_method="modelopt", quant_algo="NVFP4"),
    "mxfp4": relabelled(_MXFP4, _as_mx_blocks, quant_method="mxfp4"),
}
