"""Finds the matrix of a model that an adapter means by a module's name."""

import re
from typing import NamedTuple

from shard.architecture.gguf.source import MODEL_NAMES as GGUF_NAMES
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import whole_table
from shard.formats.slices import MatrixSlice

# What stands before a module's name differs between the classes and the versions of transformers.
_PREFIX = re.compile(r"\A((base_model|model|language_model|transformer|module|_orig_mod)\.)+")
_WRAPPERS = re.compile(r"\.(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.)")
# By their keys in the table of parameters, the matrices that are not multiplied through `Binder.projection`.
_NOT_ADAPTABLE = {
    re.compile(r"embedding|layer_inputs\.table"): "the embedding",
    re.compile(r"head"): "the head",
    re.compile(r".*\.router"): "the router of a mixture",
    re.compile(r".*\.\d+\.(gate|up|down)"): "an expert",
    re.compile(r".*\.(key_)?expansion"): "the expansion of latent attention",
}
# Queries and keys are put back into transformers' order as they load, so these have the rows that an adapter expects.
_IN_GGUF = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(.*)")


class Target(NamedTuple):
    matrix: MatrixSlice  # only its module and its whole shape have a meaning here
    obstacle: str  # what it is, if it cannot take a term


class Targets:
    def __init__(self, spec: ModelSpec) -> None:
        self.is_gguf = spec.names.layer == GGUF_NAMES.layer
        self._targets = {"lm_head": Target(MatrixSlice.whole("lm_head", 0, 0), "the head")}  # even if it is tied
        for key, entry in whole_table(spec).items():
            if isinstance(entry, MatrixSlice):
                obstacle = next((what for keys, what in _NOT_ADAPTABLE.items() if keys.fullmatch(key)), "")
                self._targets[_stem(entry.module)] = Target(entry, obstacle)

    def find(self, module: str) -> Target | None:
        stem = _stem(module)
        if self.is_gguf and (in_a_layer := _IN_A_LAYER.fullmatch(stem)) and in_a_layer[2] in _IN_GGUF:
            stem = GGUF_NAMES.layer.format(in_a_layer[1]) + _IN_GGUF[in_a_layer[2]]
        return self._targets.get(stem)


def _stem(module: str) -> str:
    return _PREFIX.sub("", _WRAPPERS.sub("", module))
