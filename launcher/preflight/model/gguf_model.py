"""Reads a model in GGUF files, which hold what other checkpoints keep in config.json and the files beside it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.preflight.model.identify import IdentifiedModel
from launcher.preflight.model.pooling.task import find_pooling_in_gguf
from shard.architecture.gguf.catalog import describe, read_gguf_catalog
from shard.checkpoint.gguf.header import Metadata
from shard.checkpoint.gguf.reader import read_headers

# From the keys under general.sampling to those of generation_config.json.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def identify_gguf(path: Path, on_progress: Callable[[], None], task: str = "auto") -> IdentifiedModel:
    """Raises if the model cannot be served."""
    header = read_headers(path, on_progress)
    config = describe(header)
    catalog = read_gguf_catalog(config, header.files)
    found = find_pooling_in_gguf(header.metadata, task)
    if found:
        catalog = replace(catalog, spec=replace(catalog.spec, generates=False))
    return IdentifiedModel(
        folder=path.parent,
        config=config,
        spec=catalog.spec,
        find_catalog=lambda: catalog,
        generation_config=_generation_config(header.metadata),
        gguf=header.metadata,
        pooling=found.spec if found else None,
        notes=found.notes if found else (),
    )


def _generation_config(metadata: Metadata) -> dict[str, Any]:
    config = {}
    for key, name in _SAMPLING_KEYS.items():
        value = metadata.get(f"general.sampling.{key}")
        # A float32 holds 0.6 as 0.60000002.
        config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
    return config
