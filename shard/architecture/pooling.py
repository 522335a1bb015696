"""How a model that embeds or reranks gets from its last layer to an input's vector. It travels as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from shard.architecture.catalog import read_all
from shard.architecture.families import read_spec
from shard.architecture.families.encoders import ENCODER_FAMILIES
from shard.architecture.spec import NO_HEAD, ModelSpec
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.mismatch import mismatches
from shard.checkpoint.renaming import unwrapped
from shard.checkpoint.stored import StoredTensor

# In the order in which sentence-transformers joins them, if a checkpoint only has a flag for each.
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
HEAD_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")  # classes of torch.nn

Route = Literal["encoder", "decoder", "transformers"]
# What the model gives: a hidden state for each token, the logits of the last, or its own classifier's score.
Output = Literal["hidden", "logits", "score"]


@dataclass(frozen=True)
class HeadStep:
    kind: Literal["dense", "layer_norm", "normalize"]
    inputs: int = 0
    outputs: int = 0
    module: str = ""  # what the names of its tensors start with
    file: str = ""  # that holds them, if they are not with the model's weights
    bias: bool = True
    activation: str = "Identity"
    adds_input: bool = False  # through a matrix "residual", if the sizes differ

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by name."""
        if self.kind == "normalize":
            return {}
        weight = (self.outputs, self.inputs) if self.kind == "dense" else (self.outputs,)
        shapes: dict[str, tuple[int, ...]] = {f"{self.module}.weight": weight}
        if self.bias:
            shapes[f"{self.module}.bias"] = (self.outputs,)
        if self.adds_input and self.inputs != self.outputs:
            shapes["residual.weight"] = weight
        return shapes

    def find_tensors(self, model_files: Sequence[Path]) -> dict[str, StoredTensor]:
        if not self.shapes:
            return {}
        found = read_all([Path(self.file)] if self.file else model_files)
        sources = {name: stored for name, stored in unwrapped(found).items() if name in self.shapes}
        if problems := mismatches(self.shapes, sources, found):
            raise CheckpointError(*(f"{self.file}: {each}" if self.file else each for each in problems))
        return {name: found[stored] for name, stored in sources.items()}


@dataclass(frozen=True)
class PoolingSpec:
    task: Literal["embed", "rerank"]
    route: Route
    output: Output = "hidden"
    modes: tuple[str, ...] = ("lasttoken",)  # their results stand side by side
    steps: tuple[HeadStep, ...] = ()
    # With logits, the score is that of the first of these tokens, less that of any second.
    score_tokens: tuple[int, ...] = ()
    padding_token: int | None = None  # a decoder's classifier reads the last token that is not this one

    @property
    def files(self) -> list[Path]:
        """Beside those of the model's weights."""
        return list(dict.fromkeys(Path(step.file) for step in self.steps if step.file))

    def model_files(self, all_files: Sequence[Path]) -> list[Path]:
        return [path for path in all_files if path not in self.files]

    @property
    def reads_only_the_last_token(self) -> bool:
        return self.modes == ("lasttoken",)

    def dimensions(self, hidden_size: int) -> int:
        """Of an input's vector. Raises if the steps do not fit each other."""
        width = len(self.modes) * hidden_size if self.output == "hidden" else 1
        for step in self.steps:
            if step.shapes and step.inputs != width:
                raise CheckpointError(f"{step.file} takes {step.inputs} dimensions, but is given {width}")
            width = step.outputs or width
        return width

    def read_native_spec(self, config: Mapping[str, Any]) -> ModelSpec:
        if self.route == "encoder":
            return ENCODER_FAMILIES[config["model_type"]].read(ConfigJson(config))
        return self.of_decoder(read_spec(config))

    def of_decoder(self, spec: ModelSpec) -> ModelSpec:
        """Without what only generating needs. A head that is tied is one that no checkpoint need have."""
        spec = replace(spec, generates=False, vision=None, has_other_parts=spec.has_other_parts or bool(spec.vision))
        if self.output == "logits":
            return spec
        unused = (*spec.names.unused, "score.", spec.names.head)
        return replace(spec, tied=True, names=replace(spec.names, head=NO_HEAD, unused=unused))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        values["steps"] = [HeadStep(**step) for step in values["steps"]]
        values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        return cls(**values)
