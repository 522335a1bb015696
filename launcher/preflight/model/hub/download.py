"""Decides what to fetch from the hub: nothing for a complete cache, else the small files and then the weights."""

import logging
from collections.abc import Callable
from pathlib import Path

from launcher.errors import StartError
from launcher.preflight.model.hub.cache import Snapshot
from launcher.preflight.model.hub.gguf_download import download_gguf, find_cached_gguf
from launcher.preflight.model.hub.progress import DownloadProgress
from launcher.preflight.model.hub.repository import Listing, Repository, is_offline
from launcher.preflight.model.hub.weights import download_weights
from shard.checkpoint.listing import has_usual_small_files, is_servable, serves_gguf, small_files, weight_sets
from shard_proto.progress import Progress

log = logging.getLogger(__name__)

# How many seconds a start that could do without the hub waits for the list of a commit's files.
_OPTIONAL_LISTING_TIMEOUT = 3.0


def fetch_model(
    model_id: str, revision: str | None, page: Progress, vet: Callable[[Path, list[str]], object], *, weights: bool
) -> Path:
    """Returns the folder of one commit in the cache, or a GGUF file in it.

    `vet` runs before the weights of a folder are fetched. GGUF files are fetched even without `weights`, since they
    hold all that describes the model.
    """
    name, _, wanted_gguf = model_id.partition(":")
    progress = DownloadProgress(page)
    repository = Repository(name, revision, progress)
    cached = None if wanted_gguf else repository.cached_snapshot()
    if cached and is_servable(cached.folder) and not _lacks_its_modules(cached):
        if _may_lack_small_files(cached, name) and cached.is_writable() and not is_offline():
            repository.connect()
            _complete_small_files(repository, cached)
        return cached.folder
    if cached_gguf := find_cached_gguf(repository, wanted_gguf, may_guess=False):
        return cached_gguf

    repository.connect()
    try:
        listing = repository.list_files(revision)
    except StartError:
        if cached_gguf := find_cached_gguf(repository, wanted_gguf, may_guess=True):
            return cached_gguf
        raise
    if wanted_gguf or serves_gguf(listing.files):
        return download_gguf(repository, listing, wanted_gguf, progress)
    if "config.json" not in listing.files:
        vet(Path(name), list(listing.files))  # It can tell from the names what the repository holds instead.
        raise StartError(f"{name} has no config.json")
    # Fetching one file by the revision's name records its commit, so that the cache can be found offline.
    snapshot = Snapshot(repository.download("config.json", revision).parent)
    if listing.commit != snapshot.commit:  # The branch has moved since it was listed.
        listing = repository.list_files(snapshot.commit)
    _download_small_files(repository, snapshot, listing)

    names = list(listing.files)
    vet(snapshot.folder, names)
    candidates = weight_sets(snapshot.folder, names)
    if weights and candidates:
        download_weights(repository, snapshot, [listing.files[name] for name in candidates[0]], progress)
    return snapshot.folder


def _lacks_its_modules(snapshot: Snapshot) -> bool:
    """Without that file, an embedder may look like a chat model."""
    return "modules.json" in (snapshot.recorded_names() or ()) and not (snapshot.folder / "modules.json").exists()


def _may_lack_small_files(snapshot: Snapshot, model_name: str) -> bool:
    """Another tool may have left out a file that is optional but matters, such as the chat template."""
    names = snapshot.recorded_names()
    if names is None:
        # transformers fetches no modules.json, and without it a decoder that embeds has all that a chat model has.
        may_be_pooling = any(word in model_name.lower() for word in ("embed", "rerank"))
        return may_be_pooling or not has_usual_small_files(snapshot.folder)
    return not all((snapshot.folder / name).exists() for name in small_files(names))


def _complete_small_files(repository: Repository, snapshot: Snapshot) -> None:
    """The snapshot can be served as it is, so a failure of the hub is only a warning."""
    try:
        listing = repository.list_files_within(_OPTIONAL_LISTING_TIMEOUT, snapshot.commit)
        _download_small_files(repository, snapshot, listing)
    except StartError as error:
        log.warning(
            "starting from the cache, which may lack small files such as the chat template",
            extra={"reason": str(error)},
        )


def _download_small_files(repository: Repository, snapshot: Snapshot, listing: Listing) -> None:
    for name in small_files(listing.files):
        repository.download(name, snapshot.commit)
    snapshot.record_names(listing.files)
