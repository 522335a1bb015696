"""Fetches one model of a repository of GGUF files, and nothing else of it."""

from contextlib import suppress
from pathlib import Path

from launcher.errors import StartError
from launcher.preflight.model.hub.cache import Snapshot
from launcher.preflight.model.hub.progress import DownloadProgress
from launcher.preflight.model.hub.repository import Listing, Repository
from launcher.preflight.model.hub.weights import download_weights
from shard.architecture.gguf.catalog import refuse_by_name
from shard.architecture.gguf.families import require_family
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import PEEK_BYTES, peek_architecture
from shard.checkpoint.gguf.names import choose_files, gguf_names_in, quantisation_of
from shard.checkpoint.listing import serves_gguf


def find_cached_gguf(repository: Repository, wanted: str, *, may_guess: bool) -> Path | None:
    """The first file of the model, if all of its files are in the cache. Does not ask the hub.

    Without a suffix, the choice depends on all that the repository holds. If another tool has filled the cache, that
    is unknown, and only `may_guess` lets the files in the cache decide.
    """
    snapshot = repository.referenced_snapshot()
    if snapshot is None:
        return None
    names = snapshot.recorded_names()
    if names is None and (wanted or may_guess):
        names = gguf_names_in(snapshot.folder)
    if not names or not (wanted or serves_gguf(names)):
        return None
    with suppress(CheckpointError, OSError):  # The hub may have more by now, and else the error comes from its list.
        files = [snapshot.folder / name for name in choose_files(repository.name, names, wanted)]
        if all(file.stat().st_size for file in files):
            return files[0]
    return None


def download_gguf(repository: Repository, listing: Listing, wanted: str, progress: DownloadProgress) -> Path:
    """Returns the first file of the model."""
    names = choose_files(repository.name, listing.files, wanted)
    snapshot = repository.open_snapshot(listing, names[0])
    _refuse_before_download(repository, snapshot, names[0])
    download_weights(repository, snapshot, [listing.files[name] for name in names], progress)
    snapshot.record_names(listing.files)
    repository.refer_to(snapshot)
    return snapshot.folder / names[0]


def _refuse_before_download(repository: Repository, snapshot: Snapshot, first: str) -> None:
    """A file's name tells its quantisation, and its first bytes its architecture. That can save many gigabytes."""
    if (snapshot.folder / first).exists():
        return
    source = f"{first} of {repository.name}"
    refuse_by_name(source, quantisation_of(first))
    try:
        start = repository.read_start(first, snapshot.commit, PEEK_BYTES)
    except StartError:  # The download has its own ways to the file, and its own retries.
        return
    if architecture := peek_architecture(start):
        require_family(source, architecture)
