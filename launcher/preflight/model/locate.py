"""Finds a model's folder, fetching only the files that are needed from the hub."""

from collections.abc import Callable
from pathlib import Path

from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from shard.checkpoint.listing import is_servable, small_files, weight_sets
from shard_proto.progress import Phase, Progress


def locate(
    model: ModelConfig, progress: Progress, vet: Callable[[Path, list[str]], object], *, weights: bool = True
) -> Path:
    """`vet` sees the small files and the names of all before any weights are fetched, and may raise.

    A hub model's folder is that of one commit, which pins the revision for the life of the run.
    """
    if (path := Path(str(model.id))).is_absolute():
        if not path.is_dir():
            problem = "is a file; give the folder that holds config.json" if path.exists() else "does not exist"
            raise StartError(f"model.id: {path} {problem}")
        return path
    from launcher.preflight.model.hub import Hub

    hub = Hub(str(model.id), model.revision, progress)
    with hub.explaining_errors():
        if (cached := hub.cached_folder()) and is_servable(cached):
            return cached
        progress.enter(Phase.DOWNLOADING)
        folder, names = hub.fetch_small(small_files)
        vet(folder, names)
        if weights:
            hub.fetch_large(folder, next(iter(weight_sets(folder, names)), []))
    return folder
