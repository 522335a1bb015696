"""Tells the operator which weight formats a model is served in."""

from collections import Counter

from shard.architecture.catalog import Catalog
from shard.architecture.tensors import matrices_of, whole_table
from shard.formats.base import PackedFormat
from shard.formats.floats import RoundedFormat


def format_notes(catalog: Catalog, quantize: str) -> list[str]:
    """`catalog` has `model.quantize` applied. A model of floats needs no note."""
    packed = [each for each in catalog.formats.values() if isinstance(each, PackedFormat)]
    declared = catalog.spec.quantization
    if declared and not packed and not catalog.spec.via_transformers:  # that route says what it decodes
        return [f"config.json names the quantisation {declared.method}, but every matrix is stored as floats"]
    if not packed:
        return []
    by_module = {matrix.module: catalog.format_of(matrix) for matrix in matrices_of(whole_table(catalog.spec))}
    counts = Counter(map(str, by_module.values()))
    notes = ["the matrices are " + ", ".join(f"{name} ({count})" for name, count in counts.most_common())]

    rounded = sum(isinstance(each, RoundedFormat) for each in packed)
    if quantize != "none" and rounded < len(packed):
        effect = f"rounds only what is stored as floats ({rounded} of its matrices)" if rounded else "changes nothing"
        notes.append(f"the checkpoint is quantised already, so model.quantize = {quantize} {effect}")
    return notes
