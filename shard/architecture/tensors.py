"""The table of a model's parameters. It tells preflight what to expect, the planner how large, the loader where."""

from shard.architecture.layers.base import LayerContext
from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.architecture.vision_tensors import vision_slices
from shard.formats.base import WeightFormat
from shard.formats.slices import MatrixSlice, ParameterTable, TensorSlice


def parameter_table(spec: ModelSpec, share: RankShare) -> ParameterTable:
    """One rank's parameters, by names such as "3.mixer.query". The embedding comes first. A tied head has none."""
    names = spec.names
    width = spec.hidden_size
    vocabulary = share.features(spec.vocab_size)

    table: ParameterTable = {"embedding": _lookup_table(names.embedding, spec.vocab_size, vocabulary, width)}
    if names.positions:
        table["positions"] = _lookup_table(names.positions, spec.max_positions, range(spec.max_positions), width)
    for index in range(len(spec.layers)):
        table |= {f"{index}.{key}": entry for key, entry in _layer_parameters(spec, index, share).items()}
    table |= spec.norm.parameters("final_norm", names.final_norm, width)
    if not spec.tied:
        table["head"] = head_matrix(spec, share)
    table.update(vision_slices(spec, share))
    return table


def head_matrix(spec: ModelSpec, share: RankShare) -> MatrixSlice:
    """Each rank scores its own part of the vocabulary."""
    module = spec.names.embedding if spec.tied else spec.names.head
    vocabulary = share.features(spec.vocab_size)
    return MatrixSlice(module, spec.vocab_size, spec.hidden_size, (vocabulary,), range(spec.hidden_size))


def stored_slices(table: ParameterTable, weight_format: WeightFormat) -> list[TensorSlice]:
    """All that must be read from a checkpoint of this format."""
    slices: list[TensorSlice] = []
    for entry in table.values():
        if isinstance(entry, TensorSlice):
            slices.append(entry)
            continue
        slices += weight_format.stored_tensors(entry).values()
        if bias := entry.bias:
            slices.append(bias)
    return slices


def stored_shapes(spec: ModelSpec, weight_format: WeightFormat) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor that a complete checkpoint holds, by its name there."""
    table = parameter_table(spec, RankShare(rank=0, ranks=1))
    return {each.tensor: each.shape for each in stored_slices(table, weight_format)}


def weight_bytes(spec: ModelSpec, share: RankShare, weight_format: WeightFormat, float_size: int) -> int:
    """The memory of one rank's weights, on a device that keeps a float weight in `float_size` bytes."""
    total = 0
    for entry in parameter_table(spec, share).values():
        if isinstance(entry, TensorSlice):
            total += entry.elements * float_size
            continue
        total += weight_format.loaded_bytes(entry, float_size)
        if bias := entry.bias:
            total += bias.elements * float_size
    if spec.tied and not weight_format.loads_in_place:  # the head is then a converted copy of the embedding
        total += weight_format.loaded_bytes(head_matrix(spec, share), float_size)
    return total


def _lookup_table(module: str, rows: int, own: range, width: int) -> TensorSlice:
    return TensorSlice(f"{module}.weight", (rows, width), (own,), range(width))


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
