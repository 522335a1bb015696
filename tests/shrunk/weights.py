"""Random weights of which each one matters, under the names and in the layouts of published checkpoints."""

import math
import re
import tempfile

import torch
from safetensors.torch import load_file

from tests.shrunk import layers, sources

_MOST_WEIGHTS = 300_000_000
_NOISE = 0.2
_STACKED = re.compile(r"experts\.(gate_up|down)_proj$")
# Where `save_pretrained` does not undo all that loading does. Loading the twin confirms that transformers reads these.
_PUBLISHED_NAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    },
    "gemma3": {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    "kimi_k25": {r"^language_model\.model\.blocks": "language_model.model.layers"},
}


def random_tensors(config):
    """By their names in a file, in the config's dtype."""
    _refuse_large(layers.skeleton(config))
    torch.manual_seed(0)
    resolved = sources.resolve(config)
    dtype = resolved.dtype or resolved.get_text_config().dtype or torch.bfloat16
    model = sources.model_class(config)(resolved)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(_random(name, tensor, resolved.get_text_config()))
        for module in model.modules():
            _temper_attention(module)
    unrounded = model._keep_in_fp32_modules_strict or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(part in name for part in unrounded):
            tensor.data = tensor.data.to(dtype)
    if model.can_generate():  # some configs have settings that it would not save
        model.generation_config = type(model.generation_config)()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
    return _as_published(tensors, resolved.model_type)


def _refuse_large(model):
    tensors = dict(model.named_parameters())
    total = sum(tensor.numel() for tensor in tensors.values())
    if total > _MOST_WEIGHTS:
        name = max(tensors, key=lambda name: tensors[name].numel())
        raise sources.Unusable(f"{total:,} weights remain; no rule shrinks {name} {list(tensors[name].shape)}")


def _random(name, tensor, text_config):
    if name.endswith("tid2eid"):  # distinct experts for each token
        return torch.rand(len(tensor), text_config.num_local_experts).argsort()[:, : tensor.shape[1]]
    if not tensor.is_floating_point():
        return tensor
    noise = torch.randn(tensor.shape)
    if name.endswith("A_log"):  # from heads that remember the whole prompt to ones that forget in a token or two
        return torch.linspace(-5, 0, tensor.numel()).view_as(tensor) + _NOISE * noise
    if name.endswith(("bias", "sinks")):
        return _NOISE * noise
    if tensor.ndim <= 1:  # transformers knows whether a norm is neutral at 0 or at 1; bounds start out infinite
        return tensor.nan_to_num(posinf=3, neginf=-3) + _NOISE * noise
    inputs = tensor.shape[-1] if tensor.ndim <= 3 else tensor[0].numel()
    return noise * _gain(name, text_config) / math.sqrt(inputs)


def _gain(name, text_config):
    """An expert that clamps its activations must reach the limit."""
    limit = getattr(text_config, "swiglu_limit", None)
    if not (limit and _STACKED.search(name)):
        return 1
    return limit / 2 if name.endswith("gate_up_proj") else (2 / limit) ** 2


def _temper_attention(module):
    """Scores get a spread of about 1. Gemma 4 would otherwise attend to one token, and Granite to all alike."""
    scaling = getattr(module, "scaling", None)
    width = getattr(module, "head_dim", None)
    if not (isinstance(scaling, float | int) and width and hasattr(module, "q_proj")):
        return
    weight = getattr(getattr(module, "q_norm", module.q_proj), "weight", None)
    if weight is not None and (weight.ndim == 2 or weight.mean() > 0.5):
        weight /= scaling * math.sqrt(width)


def _as_published(tensors, model_type):
    for pattern, replacement in _PUBLISHED_NAMES.get(model_type, {}).items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    if model_type == "qwen3_vl_moe":
        return {name: tensor.mT if _STACKED.search(name) else tensor for name, tensor in tensors.items()}
    return tensors


def drafter_tensors(config, tensors):
    """Some of the layer for multi-token prediction that the config announces. A server must pass over it."""
    text = config.get("text_config") or config
    width = text.get("hidden_size")
    if text.get("mtp_num_hidden_layers"):
        names = ("mtp.fc.weight", "mtp.norm.weight")
    elif text.get("num_nextn_predict_layers") and "model.layers.0.input_layernorm.weight" in tensors:
        layer = f"model.layers.{text['num_hidden_layers']}"
        names = (f"{layer}.eh_proj.weight", f"{layer}.input_layernorm.weight")
    else:
        return {}
    return {names[0]: torch.randn(width, 2 * width).bfloat16(), names[1]: torch.randn(width).bfloat16()}
