"""Packs tensors as a config's quantisation settings say. It shares no code with the server's readers."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.shrunk.sources import Unusable
from tests.support.formats import quantised
from tests.support.formats.quantised import WRITERS

_STACKED = re.compile(r"(.*experts)\.(gate_up|down)_proj")
_NOT_LINEAR = re.compile(r"embed|emb$|wte|wpe|\.gate$|router")
_HEAD = re.compile(r"(^|\.)(lm_)?head$")
_TOWER = re.compile(r"vis(ion|ual)|audio|projector")
# DeepSeek's checkpoints have these in float, though their configs list no exceptions.
_FLOAT_BESIDE_FP8 = re.compile(r"weights_proj|compressor")
_IGNORE_KEYS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")
_MODELOPT = {
    "FP8": "modelopt fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "modelopt fp8 by row",
    "NVFP4": "modelopt nvfp4",
    "W4A16_NVFP4": "modelopt nvfp4",
}


@dataclass(frozen=True)
class Method:
    label: str
    writer_for: Callable  # from a module's name to its writer, or to None if it stays in float


def read_method(config, side_file):
    inner = (config.get("text_config") or {}).get("quantization_config")
    settings = config.get("quantization_config") or inner or {}
    if side_file:
        settings = {"quant_method": "modelopt", **side_file.get("quantization", side_file), **settings}
    if not settings:
        return Method("none", lambda _: None)
    readers = {
        "fp8": lambda settings: _fp8(settings, config.get("expert_dtype")),
        "compressed-tensors": _compressed_tensors,
        "modelopt": _modelopt,
        "mxfp4": _mxfp4,
        "awq": _awq,
        "gptq": _gptq,
    }
    name = settings.get("quant_method")
    if name not in readers:
        raise Unusable(f"there is no writer for the quant_method {name!r}")
    method = readers[name](settings)
    ignored = [pattern for key in _IGNORE_KEYS for pattern in settings.get(key) or ()]

    def writer_for(module):
        is_outside = inner and _TOWER.search(module)
        if is_outside or _NOT_LINEAR.search(module) or _matches(module, ignored):
            return None
        return method.writer_for(module)

    return Method(method.label, writer_for)


def _matches(module, patterns):
    """A pattern is `re:` and an expression, or whole parts of a name with wildcards.

    Some configs name modules as transformers does in memory, with a `model.` that the files lack.
    """
    for pattern in patterns:
        if pattern.startswith("re:"):
            if re.match(pattern[3:], module):
                return True
        elif fnmatch.fnmatchcase(f".model.{module}.", f"*.{pattern}.*"):
            return True
    return False


def _but_the_head(writer):
    return lambda module: None if _HEAD.search(module) else writer


def _fp8(settings, expert_dtype):
    block = settings.get("weight_block_size")
    if not block:
        return Method("fp8 by tensor", _but_the_head(quantised.fp8_by_tensor(settings.get("activation_scheme"))))
    is_ue8m0 = settings.get("scale_fmt") == "ue8m0"
    label = "fp8 by block, ue8m0" if is_ue8m0 else "fp8 by block"
    if expert_dtype == "fp4":
        dense, experts = quantised.DEEPSEEK_V4
        label += ", fp4 experts"
    else:
        dense = experts = quantised.fp8_by_block(block, powers_of_two=is_ue8m0)

    def writer_for(module):
        if _HEAD.search(module) or _FLOAT_BESIDE_FP8.search(module):
            return None
        return experts if ".experts." in module else dense

    return Method(label, writer_for)


def _compressed_tensors(settings):
    groups = []
    labels = set()
    for group in settings["config_groups"].values():
        layout = group.get("format") or settings["format"]
        arguments = {key: value for key, value in group["weights"].items() if value is not None}
        groups.append((group["targets"], quantised.compressed(layout, scales_in=torch.bfloat16, **arguments)))
        labels.add(f"{arguments['type']}{arguments['num_bits']} by {arguments['strategy']}")

    def writer_for(module):
        named = [writer for targets, writer in groups if _matches(module, targets)]
        by_class = [writer for targets, writer in groups if "Linear" in targets]
        return next(iter(named + by_class), None)

    return Method(f"compressed-tensors {', '.join(sorted(labels))}", writer_for)


def _modelopt(settings):
    def writer(algorithm):
        if algorithm not in _MODELOPT:
            raise Unusable(f"there is no writer for ModelOpt's {algorithm!r}")
        if algorithm.startswith("W4A16"):
            return WRITERS[_MODELOPT[algorithm]].changed(_without_input_scale)
        return WRITERS[_MODELOPT[algorithm]]

    algorithm = settings.get("quant_algo")
    if algorithm != "MIXED_PRECISION":
        return Method(f"modelopt {algorithm}", _but_the_head(writer(algorithm)))
    writers = {name: writer(each["quant_algo"]) for name, each in settings["quantized_layers"].items()}
    return Method(
        f"modelopt {algorithm}",
        lambda module: next((each for name, each in writers.items() if _matches(module, [name])), None),
    )


def _without_input_scale(tensors):
    return {suffix: tensor for suffix, tensor in tensors.items() if suffix != ".input_scale"}


def _mxfp4(_):
    return Method("mxfp4", lambda module: WRITERS["mxfp4"] if ".experts" in module else None)


def _in_text_layers(writer):
    return lambda module: None if _HEAD.search(module) or _TOWER.search(module) else writer


def _awq(settings):
    return Method("awq", _in_text_layers(quantised.awq(settings["group_size"])))


def _gptq(settings):
    version = 2 if settings.get("checkpoint_format") == "gptq_v2" else 1
    bits = settings["bits"]
    writer = quantised.gptq(bits, settings["group_size"], settings.get("sym", True), version, settings.get("desc_act"))
    return Method(f"gptq {bits}-bit", _in_text_layers(writer))


def pack(tensors, method, hidden_size):
    """Returns the tensors to store, and the float ones that they stand for."""
    stored = {}
    twin = dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        stacked = _STACKED.fullmatch(name)
        if stacked:
            writer = method.writer_for(f"{stacked[1]}.0.down_proj")
        else:
            writer = method.writer_for(module) if tensor.ndim == 2 and module != name else None
        if writer is None:
            stored[name] = tensor
        elif stacked:
            parts, twin[name] = _pack_experts(stacked, tensor.float(), writer, hidden_size)
            stored |= parts
        else:
            parts, twin[name] = writer.pack(tensor.float())
            stored |= {module + suffix: part for suffix, part in parts.items()}
    return stored, twin


def _pack_experts(name, tensor, writer, hidden_size):
    """gpt-oss keeps packed experts stacked. All other quantisers make a module of each matrix."""
    prefix, projection = name.groups()
    is_transposed = tensor.shape[2 if projection == "gate_up" else 1] != hidden_size
    matrices = (tensor.mT if is_transposed else tensor).contiguous()
    if writer is WRITERS["mxfp4"]:
        parts, twin = writer.pack(matrices.flatten(0, 1))
        stored = {name[0] + suffix: part.unflatten(0, matrices.shape[:2]) for suffix, part in parts.items()}
    else:
        stored = {}
        twins = []
        projections = projection.split("_")
        for expert, matrix in enumerate(matrices):
            for each, rows in zip(projections, matrix.chunk(len(projections)), strict=True):
                parts, floats = writer.pack(rows)
                stored |= {f"{prefix}.{expert}.{each}_proj{suffix}": part for suffix, part in parts.items()}
                twins.append(floats)
        twin = torch.cat(twins)
    twin = twin.reshape(matrices.shape)
    return stored, twin.mT if is_transposed else twin
