"""From what a model gives for an input's tokens to the input's vector, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shard.architecture.pooling import HeadStep, PoolingSpec
from shard.engine.sequence import SequenceState
from shard.models.mapped_files import WeightFiles
from shard_kernels.page_table import count_within
from shard_kernels.transfer import upload_array


class Part(NamedTuple):
    """Some consecutive positions of an input, among all those that are pooled."""

    positions: range
    pooled: range


class Head:
    """Every mode is a maximum or a weighted sum, so an input can be pooled part by part."""

    def __init__(self, spec: PoolingSpec, files: WeightFiles, device: torch.device) -> None:
        self.spec = spec
        self._device = device
        self._steps = [_Step(step, spec, files, device) for step in spec.steps]

    def pooled_positions(self, sequence: SequenceState) -> range:
        """Those that its vector depends on. The last token counts even if a prompt leaves nothing else."""
        end = len(sequence.tokens)
        first = min(sequence.pooling.skipped if sequence.pooling else 0, end - 1)
        if self.spec.reads_only_the_last_token:
            return range(end - 1, end)
        return range(first, first + 1 if self.spec.modes == ("cls",) else end)

    def pool(self, rows: Tensor, parts: Sequence[Part]) -> Tensor:
        """[part, mode, feature], from a row for each position of each part."""
        if self.spec.score_tokens:
            first, *second = self.spec.score_tokens
            rows = rows[:, first, None] - rows[:, second[0], None] if second else rows[:, first, None]
        rows = rows.float()
        if self.spec.modes in (("cls",), ("lasttoken",)):
            return rows[:, None]

        counts = numpy.array([len(part.positions) for part in parts])
        starts = numpy.array([(part.positions.start, part.pooled.start, part.pooled.stop) for part in parts])
        start, first_pooled, end = starts.repeat(counts, axis=0).T
        positions = start + count_within(counts)
        lengths = upload_array(counts, self._device)
        results = []
        for mode in self.spec.modes:
            if mode == "max":
                results.append(torch.segment_reduce(rows, "max", lengths=lengths, unsafe=True))
                continue
            weights = upload_array(_weights(mode, positions, first_pooled, end).astype(numpy.float32), self._device)
            results.append(torch.segment_reduce(rows * weights[:, None], "sum", lengths=lengths, unsafe=True))
        return torch.stack(results, dim=1)

    def merge(self, earlier: Tensor, later: Tensor) -> Tensor:
        """The pool of two parts of one input."""
        pairs = zip(self.spec.modes, earlier, later, strict=True)
        return torch.stack([torch.maximum(one, other) if mode == "max" else one + other for mode, one, other in pairs])

    def finish(self, pools: Tensor) -> Tensor:
        """[input, dimension], from the pools of whole inputs."""
        vectors = pools.flatten(1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors


def _weights(
    mode: str, positions: NDArray[numpy.int64], first: NDArray[numpy.int64], end: NDArray[numpy.int64]
) -> NDArray[numpy.float64]:
    """Of each row in the sum."""
    weights: NDArray[numpy.float64]
    if mode == "mean":
        weights = 1 / (end - first)
    elif mode == "mean_sqrt_len_tokens":
        weights = 1 / numpy.sqrt(end - first)
    elif mode == "weightedmean":  # a token's weight is its position, counted from 1
        weights = 2 * (positions + 1) / ((end - first) * (end + first + 1))
    else:
        weights = (positions == (first if mode == "cls" else end - 1)).astype(numpy.float64)
    return weights


class _Step:
    def __init__(self, step: HeadStep, spec: PoolingSpec, files: WeightFiles, device: torch.device) -> None:
        self._step = step
        stored = step.find_tensors(spec.model_files(files.paths))
        self._tensors = {name: files.view(each).to(device, torch.float32, copy=True) for name, each in stored.items()}
        self._activation = getattr(torch.nn, step.activation)()

    def __call__(self, x: Tensor) -> Tensor:
        step = self._step
        if step.kind == "normalize":
            return functional.normalize(x, dim=1)
        weight = self._tensors[f"{step.module}.weight"]
        bias = self._tensors.get(f"{step.module}.bias")
        if step.kind == "layer_norm":
            return functional.layer_norm(x, weight.shape, weight, bias)
        result: Tensor = self._activation(functional.linear(x, weight, bias))
        if not step.adds_input:
            return result
        residual = self._tensors.get("residual.weight")
        return result + (x if residual is None else functional.linear(x, residual))
