"""The table of a model's parameters. It tells preflight what to expect, the planner how large, the loader where."""

from collections.abc import Mapping

from shard.architecture.layers.base import LayerContext
from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.architecture.vision.tensors import vision_slices
from shard.formats.base import ExpectedTensor, WeightFormat
from shard.formats.floats import FLOATS
from shard.formats.slices import MatrixSlice, ParameterTable, TensorSlice


def parameter_table(spec: ModelSpec, share: RankShare) -> ParameterTable:
    """One rank's parameters, by names such as "3.mixer.query". The embedding comes first. A tied head has none."""
    names = spec.names
    width = spec.hidden_size

    table: ParameterTable = {"embedding": _vocabulary_matrix(names.embedding, spec, share)}
    if names.positions:
        count = spec.max_positions
        table["positions"] = TensorSlice(f"{names.positions}.weight", (count, width), (range(count),), range(width))
    for index in range(len(spec.layers)):
        table |= {f"{index}.{key}": entry for key, entry in _layer_parameters(spec, index, share).items()}
    table |= spec.norm.parameters("final_norm", names.final_norm, width)
    if not spec.tied:
        table["head"] = _vocabulary_matrix(names.head, spec, share)
    table.update(vision_slices(spec, share))
    return table


def whole_table(spec: ModelSpec) -> ParameterTable:
    """The parameters of the model on one rank."""
    return parameter_table(spec, RankShare(rank=0, ranks=1))


def matrices_of(table: ParameterTable) -> list[MatrixSlice]:
    return [entry for entry in table.values() if isinstance(entry, MatrixSlice)]


def expected_tensors(spec: ModelSpec, formats: Mapping[str, WeightFormat]) -> dict[str, ExpectedTensor]:
    """Every tensor that a complete checkpoint holds, by its name there. A module that `formats` lacks has floats."""
    expected: list[ExpectedTensor] = []
    for entry in whole_table(spec).values():
        if isinstance(entry, TensorSlice):
            expected.append(ExpectedTensor(entry.tensor, entry.shape))
            continue
        expected += formats.get(entry.module, FLOATS).stored_tensors(entry).values()
        if bias := entry.bias:
            expected.append(ExpectedTensor(bias.tensor, bias.shape))
    return {each.name: each for each in expected}


def weight_bytes(spec: ModelSpec, share: RankShare, formats: Mapping[str, WeightFormat], float_size: int) -> int:
    """The memory of one rank's weights, on a device that keeps a float weight in `float_size` bytes."""
    total = 0
    for entry in parameter_table(spec, share).values():
        if isinstance(entry, TensorSlice):
            total += entry.elements * float_size
            continue
        total += formats.get(entry.module, FLOATS).loaded_bytes(entry, float_size)
        if bias := entry.bias:
            total += bias.elements * float_size
    return total


def _vocabulary_matrix(module: str, spec: ModelSpec, share: RankShare) -> MatrixSlice:
    """Each rank embeds and scores its own part of the vocabulary."""
    vocabulary = share.features(spec.vocab_size)
    return MatrixSlice(module, spec.vocab_size, spec.hidden_size, (vocabulary,), range(spec.hidden_size))


def _layer_parameters(spec: ModelSpec, index: int, share: RankShare) -> ParameterTable:
    context = LayerContext(spec.names.layer.format(index), spec.hidden_size, spec.norm, share, spec.names.transposed)
    table = spec.layers[index].parameters(context)
    if spec.adapter_rank:
        for key, entry in list(table.items()):
            if isinstance(entry, MatrixSlice):
                table |= _adapter_parameters(key, entry, spec.adapter_rank)
    return table


def _adapter_parameters(key: str, base: MatrixSlice, lora_rank: int) -> ParameterTable:
    """XComposer's partial LoRA. A is cut like the base's inputs, and B like its outputs."""
    inner = range(lora_rank)
    lora_a = TensorSlice(f"{base.module}.Plora_A.weight", (lora_rank, base.inputs), (inner,), base.columns)
    lora_b = TensorSlice(f"{base.module}.Plora_B.weight", (base.outputs, lora_rank), base.rows, inner)
    return {f"{key}.lora_a": lora_a, f"{key}.lora_b": lora_b}
