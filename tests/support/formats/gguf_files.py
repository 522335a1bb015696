"""GGUF files of tiny checkpoints, written by the gguf library as llama.cpp's converter would write them."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support import checkpoints
from tests.support.formats import gguf_layout

# The K types need whole blocks of 256 inputs. Three ranks cut inside those, and the odd vocabulary inside a panel.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
# Where a block has its float16 scales, in the types that the library cannot write.
_SCALE_OFFSETS = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ4_NL: (0,),
    Type.IQ4_XS: (0,),
}


def random_blocks(kind, outputs, inputs, rng):
    """Any bytes but for the scales, which make weights of about the size that a tiny checkpoint has."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (outputs * inputs // weights, size), dtype=np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] = rng.integers(8, 24, (len(blocks), 4))
        return blocks.reshape(outputs, -1)

    def set_scales(largest):
        for offset in _SCALE_OFFSETS[kind]:
            scales = rng.uniform(-largest, largest, (len(blocks), 1)).astype(np.float16)
            blocks[:, offset : offset + 2] = scales.view(np.uint8)

    set_scales(1)
    set_scales(0.1 / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(outputs, -1)


def _stored(floats, kind, rng):
    if kind in _SCALE_OFFSETS or kind == Type.NVFP4:
        *rows, inputs = floats.shape
        return random_blocks(kind, floats.size // inputs, inputs, rng).reshape(*rows, -1)
    return gguf.quantize(np.ascontiguousarray(floats), kind)


def _is_matrix(name, array):
    """Whether the converter would quantise it."""
    stays_exact = any(module in name for module in ("position_embd", "ffn_gate_inp", "ssm_conv1d"))
    return array.ndim > 1 and name.endswith(".weight") and not stays_exact


def tokenizer_keys():
    """Those of the tiny checkpoints' tokenizer."""
    model = json.loads(checkpoints.byte_level_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    padding = [f"[PAD{token}]" for token in range(len(tokens), checkpoints.VOCAB)]
    kinds = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * (len(tokens) - 3)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds + [gguf.TokenType.UNUSED] * len(padding)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": checkpoints.EOS,
        "tokenizer.chat_template": checkpoints.TEMPLATE,
    }


def write(path, architecture, keys, tensors=None, **options):
    """`tensors` has an array and a type for each name. What is None is left out. Returns the first file."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in (tensors or {}).items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def convert(source, path, kind="F32", *, twin=None, architecture=None, keys=None, tensors=None, **options):
    """`kind` names the type of the matrices, or is a function from a matrix's name to that.

    `twin` becomes a float32 checkpoint with the weights that the library reads from the file.
    `keys` and `tensors` are added to those of the checkpoint, or replace them.
    """
    config = json.loads((source / "config.json").read_text())
    architecture = architecture or gguf_layout.ARCHITECTURES.get(config["model_type"], config["model_type"])
    rng = np.random.default_rng(0)

    # All weights in one array, and their indices, which show where each stored weight belongs in the twin.
    originals = load_file(source / "model.safetensors")
    weights = torch.cat([tensor.float().flatten() for tensor in originals.values()]).numpy()
    indices = {}
    start = 0
    for name, tensor in originals.items():
        indices[name] = np.arange(start, start + tensor.numel()).reshape(tensor.shape)
        start += tensor.numel()

    stored = {name: (array, Type.F32) for name, array in gguf_layout.extra_tensors(config, architecture).items()}
    for name, own in gguf_layout.rearranged(indices, config, architecture).items():
        if not _is_matrix(name, own):
            stored[name] = np.ascontiguousarray(gguf_layout.stored_values(name, weights[own], architecture)), Type.F32
            continue
        own_kind = Type[kind(name) if callable(kind) else kind]
        stored[name] = _stored(weights[own], own_kind, rng), own_kind
        weights[own] = gguf.dequantize(*stored[name])
    if twin:
        floats = {name: torch.from_numpy(weights[own]) for name, own in indices.items()}
        checkpoints.edit_tensors(checkpoints.copy(source, twin), lambda _: floats)
    all_keys = gguf_layout.model_keys(config, architecture) | tokenizer_keys() | (keys or {})
    return write(path, architecture, all_keys, stored | (tensors or {}), **options)
