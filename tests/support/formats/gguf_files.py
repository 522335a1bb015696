"""GGUF files of tiny checkpoints, written by the gguf library as llama.cpp's converter would write them."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support import checkpoints

# The K types need whole blocks of 256 inputs. Three ranks cut inside those, and the odd vocabulary inside a panel.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
_ARCHITECTURES = {"mistral": "llama", "gpt_bigcode": "starcoder"}
_PAIRED = ("llama", "internlm2")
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
        return random_blocks(kind, *floats.shape, rng)
    return gguf.quantize(np.ascontiguousarray(floats), kind)


def _row_order(name, architecture, rows, head_dim):
    """Which of transformers' rows each stored row is."""
    order = np.arange(rows)
    if architecture in _PAIRED and (".attn_q." in name or ".attn_k." in name):
        head, place = np.divmod(order, head_dim)
        order = head * head_dim + place // 2 + place % 2 * (head_dim // 2)
    return order


def _model_keys(config, architecture):
    width = config.get("n_embd") or config["hidden_size"]
    heads = config.get("n_head") or config["num_attention_heads"]
    rope = config.get("rope_parameters") or {}
    is_gpt = "n_embd" in config
    keys = {
        "context_length": config.get("n_positions") or config["max_position_embeddings"],
        "embedding_length": width,
        "block_count": config.get("n_layer") or config["num_hidden_layers"],
        "feed_forward_length": (config["n_inner"] or 4 * width) if is_gpt else config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": (1 if config.get("multi_query") else None)
        if is_gpt
        else config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps"),
        "attention.layer_norm_epsilon": config.get("layer_norm_epsilon") or config.get("norm_epsilon"),
        "attention.sliding_window": config.get("sliding_window") if architecture in ("gemma2", "phi3") else None,
        "attn_logit_softcapping": config.get("attn_logit_softcapping"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "rope.freq_base": rope.get("rope_theta"),
    }
    if architecture == "phi3":
        keys["rope.dimension_count"] = int(rope["partial_rotary_factor"] * width) // heads
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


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
    architecture = architecture or _ARCHITECTURES.get(config["model_type"], config["model_type"])
    model_keys = _model_keys(config, architecture)
    (arch,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA if architecture in _PAIRED else arch, 8)
    rng = np.random.default_rng(0)

    stored = {}
    floats = {}
    for old_name, tensor in load_file(source / "model.safetensors").items():
        name = names.get_name(old_name, try_suffixes=(".weight", ".bias"))
        is_matrix = tensor.ndim == 2 and name != "position_embd.weight"
        is_transposed = is_matrix and architecture == "gpt2" and name.startswith("blk.")
        offset = 1 if architecture == "gemma2" and name.endswith("norm.weight") else 0
        array = tensor.float().numpy().T if is_transposed else tensor.float().numpy()
        order = _row_order(name, architecture, len(array), config.get("head_dim"))
        own_kind = Type[kind(name) if callable(kind) else kind] if is_matrix else Type.F32
        stored[name] = _stored(array[order] + offset, own_kind, rng), own_kind
        read = gguf.dequantize(*stored[name])[order.argsort()] - offset
        floats[old_name] = torch.from_numpy(read.T if is_transposed else read).float()
    if twin:
        checkpoints.edit_tensors(checkpoints.copy(source, twin), lambda _: floats)
    return write(path, architecture, model_keys | tokenizer_keys() | (keys or {}), stored | (tensors or {}), **options)
