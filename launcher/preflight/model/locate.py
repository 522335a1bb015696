"""Finds a model's folder, on this machine or through the hub."""

from collections.abc import Callable
from pathlib import Path

from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from shard_proto.progress import Progress


def locate(
    model: ModelConfig, progress: Progress, vet: Callable[[Path, list[str]], object], *, weights: bool = True
) -> Path:
    """`vet` sees the small files and the names of all before any weights are fetched, and may raise.

    A hub model's folder is that of one commit, which pins the revision for the life of the run.
    """
    path = Path(str(model.id))
    if path.is_absolute():
        _require_folder(path)
        return path
    # A local model does not pay for the import of huggingface_hub.
    from launcher.preflight.model.hub.download import fetch_model

    return fetch_model(str(model.id), model.revision, progress, vet, weights=weights)


def _require_folder(path: Path) -> None:
    if not path.exists():
        raise StartError(f"model.id: {path} does not exist")
    if not path.is_dir():
        raise StartError(f"model.id: {path} is a file; give the folder that holds config.json")
