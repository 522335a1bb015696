"""Loads one build of the C++ kernels. The structures mirror those in src/, field for field."""

import ctypes
from ctypes import Structure, c_double, c_int, c_int64, c_void_p

from shard_kernels.cpu.isa import INSTRUCTION_SETS, source_hash

PAGE = 16
ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "relu")


def _fields(pointers: str, integers: str, reals: str = "") -> list[tuple[str, type]]:
    kinds = ((pointers, c_void_p), (integers, c_int64), (reals, c_double))
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Team(Structure):
    _fields_ = (("threads", c_int64), ("progress", c_void_p))


class Norm(Structure):
    _fields_ = _fields("team weight bias", "width centered", "eps")


class Matrix(Structure):
    _fields_ = _fields("data bias scales", "type rows stride")


class Linear(Structure):
    _fields_ = (("team", c_void_p), ("parts", Matrix * 3), *_fields("", "part_count inputs outputs activation gated"))


class Attention(Structure):
    _fields_ = _fields(
        "team cache query_norm key_norm rotary", "rotary_dim heads kv_heads head_dim window", "scale softcap"
    )


class Step(Structure):
    _fields_ = _fields("spans pages", "span_count")


def load(isa: str) -> ctypes.CDLL:
    """Call after importing torch, so that both share one OpenMP pool. Calls release the GIL."""
    path = INSTRUCTION_SETS[isa].library
    library = ctypes.CDLL(str(path))
    library.sk_source_hash.restype = ctypes.c_char_p
    if library.sk_source_hash().decode() != source_hash():
        raise ImportError(f"{path} was built from other sources; reinstall shardkeeper")
    for function, arguments in (
        (library.sk_norm, [c_void_p] * 4 + [c_int]),
        (library.sk_linear, [c_void_p] * 3 + [c_int]),
        (library.sk_attention, [c_void_p] * 4),
    ):
        function.argtypes, function.restype = arguments, None
    return library
