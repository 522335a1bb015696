"""Finds a model's folder or GGUF file, on this machine or through the hub."""

from collections.abc import Callable
from pathlib import Path

from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from shard.checkpoint.gguf.names import choose_files, gguf_names_in, is_gguf
from shard.checkpoint.listing import has_usual_weights, names_in
from shard_proto.progress import Progress


def locate(
    model: ModelConfig, progress: Progress, vet: Callable[[Path, list[str]], object], *, weights: bool = True
) -> Path:
    """`vet` sees the small files and the names of all before any weights are fetched, and may raise.

    A hub model's folder is that of one commit, which pins the revision for the life of the run.
    """
    path = Path(str(model.id))
    if path.is_absolute():
        return _locate_here(path)
    # A local model does not pay for the import of huggingface_hub.
    from launcher.preflight.model.hub.download import fetch_model

    return fetch_model(str(model.id), model.revision, progress, vet, weights=weights)


def commit_of(path: Path) -> str:
    """Of a folder in the hub's cache, which may be a subfolder of a snapshot."""
    return next(folder.name for folder in (path, *path.parents) if folder.parent.name == "snapshots")


def _locate_here(path: Path) -> Path:
    folder, _, wanted_gguf = str(path).rpartition(":")
    if not path.exists() and folder and Path(folder).is_dir():
        return _choose_gguf(Path(folder), wanted_gguf)
    if not path.exists():
        raise StartError(f"model.id: {path} does not exist")
    if path.is_dir():
        is_of_gguf = not has_usual_weights(names_in(path)) and gguf_names_in(path)
        return _choose_gguf(path, "") if is_of_gguf else path
    if not is_gguf(path):
        raise StartError(f"model.id: {path} is a file; give the folder that holds config.json, or a .gguf file")
    return path


def _choose_gguf(folder: Path, wanted: str) -> Path:
    return folder / choose_files(str(folder), gguf_names_in(folder), wanted)[0]
