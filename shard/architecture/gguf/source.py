"""What a family's config is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shard.architecture.spec import ModelNames
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import GgufTensor, Metadata

MODEL_NAMES = ModelNames(embedding="token_embd", layer="blk.{}.", final_norm="output_norm", head="output")
# Tensors with a divisor for each RoPE frequency: Llama 3's or Gemma 4's, and Phi-3's for short and for long contexts.
ROPE_DIVISORS = "rope_freqs.weight"
SHORT_ROPE_DIVISORS = "rope_factors_short.weight"
ROPE_TENSORS = (ROPE_DIVISORS, SHORT_ROPE_DIVISORS, "rope_factors_long.weight")


@dataclass(frozen=True)
class Source:
    keys: Metadata  # those under the architecture's name
    tensors: Mapping[str, GgufTensor]
    rope_divisors: Mapping[str, Sequence[float]]  # the values of those ROPE_TENSORS that are in the files

    @property
    def layers(self) -> range:
        """The model's own. Blocks for predicting several tokens at once may follow them."""
        blocks = self.keys.count("block_count")
        if blocks > len(self.tensors):
            raise self.error(f"counts {blocks:,} layers, but has only {len(self.tensors)} tensors")
        layers = range(blocks - int(self.keys.number("nextn_predict_layers", 0)))
        if not layers:
            raise self.error("has only blocks for predicting several tokens at once (MTP); give the model's file")
        return layers

    @property
    def head_dim(self) -> int:
        per_head = self.keys.count("embedding_length") // self.keys.count("attention.head_count")
        return self.keys.count("attention.key_length", per_head)

    @property
    def experts(self) -> int:
        experts = self.keys.count("expert_count")
        stacks = (tensor for name, tensor in self.tensors.items() if name.endswith(".ffn_down_exps.weight"))
        if not any(stack.shape[:1] == (experts,) for stack in stacks):
            raise self.error(f"is a mixture of {experts:,} experts, but has no ffn_down_exps that stacks so many")
        return experts

    def has(self, layer: int, tensor: str) -> bool:
        return MODEL_NAMES.layer.format(layer) + tensor in self.tensors

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count that is given once, or as an array with one for each block."""
        values = self.keys.get(key)
        layers = len(self.layers)
        if type(values) is not list:
            return [self.keys.count(key, default)] * layers
        if len(values) < layers or not all(type(value) is int and value > 0 for value in values):
            raise self.error(f"needs a positive {key} for each of its {layers} layers")
        return values[:layers]

    def of_every_layer(self, key: str, default: int | None = None) -> int:
        """A count that must be the same in all."""
        first, *others = self.by_layer(key, default)
        return first if all(other == first for other in others) else self.keys.count(key)

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.keys.path} {problem}")
