"""Loads one build of the C++ kernels. The structures mirror those in src/ field for field, and are explained there."""

import ctypes
from contextlib import suppress
from ctypes import Structure, c_bool, c_char_p, c_double, c_int, c_int8, c_int64, c_void_p
from pathlib import Path

import torch

from shard_kernels.cpu.isa import INSTRUCTION_SETS, read_installed, source_hash

# The tokens in a page of the KV cache. It must equal kPage in src/kv_cache.h.
PAGE = 16
# The matrices of a linear layer. It must equal kMaxParts in src/products/matrix.h.
MOST_PARTS = 3

# In the order of the enum WeightType in src/products/matrix.h.
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# In the order of the enum Activation in src/activation.h.
ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "relu", "sigmoid", "clamped_swiglu")


class ThreadPool(Structure):
    _fields_ = (
        ("threads", c_int64),
        ("progress", c_void_p),
    )


class Norm(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("width", c_int64),
        ("centered", c_int64),
        ("eps", c_double),
    )


class Packed(Structure):
    _fields_ = (
        ("codes", c_void_p),
        ("scales", c_void_p),
        ("zeros", c_void_p),
        ("minimums", c_void_p),
        ("multipliers", c_void_p),
        ("minimum_multipliers", c_void_p),
        ("row_scales", c_void_p),
        ("order", c_void_p),
        ("width", c_int64),
        ("bits", c_int64),
        ("group", c_int64),
        ("block", c_int64),
        ("scale_type", c_int64),
        ("is_fp8", c_int64),
        ("has_table", c_int64),
        ("table", c_int8 * 16),
    )


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("packed", c_void_p),
        ("bias", c_void_p),
        ("type", c_int64),
        ("rows", c_int64),
        ("stride", c_int64),
    )


class Linear(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("parts", Matrix * MOST_PARTS),
        ("part_count", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("activation", c_int64),
        ("gated", c_int64),
        ("rounds_inputs", c_int64),
    )


class LowRank(Structure):
    _fields_ = (
        ("a", c_void_p),
        ("b", c_void_p),
        ("rank", c_int64),
        ("type", c_int64),
    )


class AdapterRows(Structure):
    _fields_ = (
        ("groups", c_void_p),
        ("rows", c_void_p),
        ("group_count", c_int64),
    )


class HeadLinear(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("heads", c_void_p),
        ("head_count", c_int64),
    )


class Router(Structure):
    _fields_ = (
        ("logits", c_void_p),
        ("choice_bias", c_void_p),
        ("scales", c_void_p),
        ("top_k", c_int64),
        ("is_softmax", c_int64),
        ("groups", c_int64),
        ("top_groups", c_int64),
        ("renormalizes", c_int64),
    )


class Experts(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("ups", c_void_p),
        ("downs", c_void_p),
        ("count", c_int64),
        ("top_k", c_int64),
    )


class DeltaNet(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("states", c_void_p),
        ("convolution", c_void_p),
        ("decay_rates", c_void_p),
        ("step_biases", c_void_p),
        ("norm", c_void_p),
        ("key_heads", c_int64),
        ("value_heads", c_int64),
        ("key_dim", c_int64),
        ("value_dim", c_int64),
        ("taps", c_int64),
    )


class Attention(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("cache", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("value_norm", c_void_p),
        ("sinks", c_void_p),
        ("rotary", c_void_p),
        ("rotary_axes", c_void_p),
        ("rotary_dim", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("latent_dim", c_int64),
        ("window", c_int64),
        ("sees_ahead", c_int64),
        ("queries_only", c_int64),
        ("rounds", c_int64),
        ("scale", c_double),
        ("softcap", c_double),
    )


class Step(Structure):
    _fields_ = (
        ("spans", c_void_p),
        ("pages", c_void_p),
        ("span_count", c_int64),
        ("rows", c_int64),
        ("rotary_positions", c_void_p),
        ("last_keys", c_void_p),
        ("state_slots", c_void_p),
    )


class Sampling(Structure):
    _fields_ = (
        ("thread_pool", c_void_p),
        ("rows", c_void_p),
        ("counts", c_void_p),
        ("masks", c_void_p),
        ("bias_indices", c_void_p),
        ("bias_values", c_void_p),
        ("bias_count", c_int64),
        ("mask_bytes", c_int64),
        ("vocab_size", c_int64),
    )


# The kernels that src/library.cpp exports. Only sk_experts returns a value.
_ARGUMENT_TYPES = {
    "sk_norm": (c_void_p, c_void_p, c_void_p, c_void_p, c_int),  # op, x, delta, out, rows
    "sk_linear": (c_void_p, c_void_p, c_void_p, c_int),  # op, x, out, rows
    "sk_adapted_linear": (*[c_void_p] * 5, c_int),  # op, slots, adapted, x, out, rows
    "sk_look_up": (c_void_p, c_void_p, c_void_p, c_int),  # op, indices, out, rows
    "sk_head_linear": (c_void_p, c_void_p, c_void_p, c_int),  # op, x, out, rows
    "sk_route": (c_void_p, c_void_p, c_void_p, c_void_p, c_int),  # op, x, experts, weights, rows
    "sk_experts": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int),  # op, x, experts, weights, out, rows
    "sk_delta_net": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),  # op, step, qkv, gates, out
    "sk_attention": (c_void_p, c_void_p, c_void_p, c_void_p),  # op, step, qkv, out
    "sk_choose_tokens": (c_void_p, c_void_p, c_void_p, c_int),  # op, logits, tokens, rows
}


def load(isa: str) -> ctypes.CDLL:
    """Loads the library for an instruction set. Calls into it release the GIL."""
    path = INSTRUCTION_SETS[isa].library
    library = _open_library(path)

    library.sk_page_words.argtypes = (c_void_p,)
    library.sk_page_words.restype = c_int64
    library.sk_source_hash.restype = c_char_p
    if library.sk_source_hash().decode() != source_hash():
        raise ImportError(f"{path} was built from other sources; reinstall shardkeeper")

    for name, argument_types in _ARGUMENT_TYPES.items():
        kernel = getattr(library, name)
        kernel.argtypes = argument_types
        kernel.restype = None
    library.sk_experts.restype = c_bool
    return library


def _open_library(path: Path) -> ctypes.CDLL:
    """Opens the library that belongs to this code, even if an upgrade has replaced its file."""
    contents = read_installed(path)
    with suppress(OSError):
        if path.read_bytes() == contents:
            return ctypes.CDLL(str(path))
    descriptor = ctypes.CDLL(None).memfd_create(path.name.encode(), 0)
    copy = Path(f"/proc/self/fd/{descriptor}")
    copy.write_bytes(contents)
    return ctypes.CDLL(str(copy))
