"""The table of a model's parameters. It tells preflight what to expect, the planner how large, the loader where."""

from collections import Counter
from collections.abc import Mapping

from shard.architecture.layers.base import LayerContext
from shard.architecture.sharding import ONLY_RANK, RankShare
from shard.architecture.spec import ModelSpec
from shard.architecture.vision.tensors import vision_slices
from shard.formats.base import ExpectedTensor, WeightFormat
from shard.formats.floats import FLOATS
from shard.formats.slices import MatrixSlice, ParameterTable, TensorSlice, within


def parameter_table(spec: ModelSpec, share: RankShare) -> ParameterTable:
    """One rank's parameters, by names such as "3.mixer.query". The embedding comes first. A tied head has none."""
    table = _outer_parameters(spec, share)
    for index in range(len(spec.layers)):
        table |= within(str(index), _layer_parameters(spec, index, share))
    return table


def whole_table(spec: ModelSpec) -> ParameterTable:
    """The parameters of the model on one rank."""
    return parameter_table(spec, ONLY_RANK)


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


class WeightSizes:
    """A mixture has tens of thousands of matrices, so layers that are alike are counted only once."""

    def __init__(self, spec: ModelSpec, formats: Mapping[str, WeightFormat]) -> None:
        self._spec = spec
        self._formats = formats
        start, end = spec.names.layer.split("{}")
        by_layer: dict[str, dict[str, WeightFormat]] = {}
        for module, weight_format in formats.items():
            number, _, rest = module.removeprefix(start).partition(end)
            by_layer.setdefault(number, {})[rest] = weight_format
        kinds = [(layer, by_layer.get(str(index))) for index, layer in enumerate(spec.layers)]
        self._layer_counts = Counter(map(kinds.index, kinds))  # by the first layer of each kind

    def on_rank(self, share: RankShare, float_size: int) -> int:
        """The memory of one rank's weights, on a device that keeps a float weight in `float_size` bytes."""
        total = self._bytes_of(_outer_parameters(self._spec, share), float_size)
        for index, count in self._layer_counts.items():
            total += count * self._bytes_of(_layer_parameters(self._spec, index, share), float_size)
        return total

    def _bytes_of(self, table: ParameterTable, float_size: int) -> int:
        total = 0
        for entry in table.values():
            if isinstance(entry, TensorSlice):
                total += entry.elements * float_size
                continue
            weight_format = FLOATS if entry.as_floats else self._formats.get(entry.module, FLOATS)
            total += weight_format.loaded_bytes(entry, float_size)
            if bias := entry.bias:
                total += bias.elements * float_size
        return total


def _outer_parameters(spec: ModelSpec, share: RankShare) -> ParameterTable:
    names = spec.names
    width = spec.hidden_size
    table: ParameterTable = {"embedding": _vocabulary_matrix(names.embedding, spec, share)}
    if names.positions:
        count = spec.first_position + spec.max_positions
        table["positions"] = TensorSlice(f"{names.positions}.weight", (count, width), (range(count),), range(width))
    if names.token_types:
        table["token_types"] = TensorSlice.whole(f"{names.token_types}.weight", spec.token_types, width)
    if spec.layer_inputs:
        table |= within("layer_inputs", spec.layer_inputs.model_parameters(len(spec.layers), width, spec.norm, share))
    table |= spec.norm.parameters("final_norm", names.final_norm, width)
    if not spec.tied:
        table["head"] = _vocabulary_matrix(names.head, spec, share)
    table.update(vision_slices(spec, share))
    return table


def _vocabulary_matrix(module: str, spec: ModelSpec, share: RankShare) -> MatrixSlice:
    """Each rank embeds and scores its own part of the vocabulary."""
    vocabulary = share.features(spec.vocab_size)
    return MatrixSlice(module, spec.vocab_size, spec.hidden_size, (vocabulary,), range(spec.hidden_size))


def _layer_parameters(spec: ModelSpec, index: int, share: RankShare) -> ParameterTable:
    context = LayerContext(spec.names.layer.format(index), spec.hidden_size, spec.norm, share, spec.names.transposed)
    table = spec.layers[index].parameters(context)
    if spec.layer_inputs:
        table |= within("input", spec.layer_inputs.layer_parameters(context.prefix, spec.hidden_size, spec.norm))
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
