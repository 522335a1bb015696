"""Fetches the two files of an adapter, and nothing else of its repository."""

from pathlib import Path

from launcher.errors import StartError
from launcher.preflight.model.hub.progress import DownloadProgress
from launcher.preflight.model.hub.repository import Repository
from launcher.preflight.model.hub.weights import download_weights
from shard.adapters.peft_config import CONFIG_FILE, PeftConfig
from shard.adapters.terms import WEIGHT_FILES
from shard_proto.progress import Progress


def fetch_adapter(source: str, page: Progress) -> Path:
    """Takes owner/name or owner/name@revision, and returns the weights' file. A complete cache does without the hub."""
    name, _, written_revision = source.partition("@")
    revision = written_revision or None
    progress = DownloadProgress(page)
    repository = Repository(name, revision, progress, is_adapter=True)
    cached = repository.referenced_snapshot()
    if cached and (cached.folder / CONFIG_FILE).exists():
        for file in WEIGHT_FILES:
            if (cached.folder / file).exists():
                return cached.folder / file

    repository.connect()
    listing = repository.list_files(revision)
    weights = next((file for file in WEIGHT_FILES if file in listing.files), None)
    if weights is None or CONFIG_FILE not in listing.files:
        raise StartError(
            f"{name} lacks {CONFIG_FILE} or {WEIGHT_FILES[0]}; "
            "if they are in one of its folders, download that, and give its path"
        )
    snapshot = repository.open_snapshot(listing, CONFIG_FILE)
    repository.download(CONFIG_FILE, snapshot.commit)
    PeftConfig(snapshot.folder)  # which refuses what it can before the weights are fetched
    download_weights(repository, snapshot, [listing.files[weights]], progress)
    repository.refer_to(snapshot)
    return snapshot.folder / weights
