"""Downloads weight files side by side: checks that they fit on the disk, counts their bytes, and verifies them."""

import errno
import hashlib
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from launcher.errors import StartError
from launcher.preflight.model.hub.cache import Snapshot
from launcher.preflight.model.hub.progress import DownloadProgress, FileProgress
from launcher.preflight.model.hub.repository import ListedFile, Repository
from launcher.wording import size
from shard.checkpoint.bad_downloads import describe_bad_download
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK

_FILES_AT_ONCE = 4
_HASH_CHUNK_BYTES = 4 << 20


class _WeightDownload:
    """One file that the snapshot lacks. Either this process fetches it, or it waits for another that does."""

    def __init__(
        self, repository: Repository, snapshot: Snapshot, listed: ListedFile, progress: DownloadProgress
    ) -> None:
        self._repository = repository
        self._snapshot = snapshot
        self._listed = listed
        self._progress = progress
        metadata = repository.file_metadata(listed.name, snapshot.commit)
        self.etag = Path(metadata.etag or listed.name).name
        self.file = FileProgress(size=metadata.size or listed.size)

    def bytes_done(self) -> int:
        if self.file.received is not None:
            return self.file.received
        if self._snapshot.has_blob(self.etag):
            return self.file.size or 0
        return self._snapshot.part_file_bytes(self.etag)

    def run(self) -> None:
        name = self._listed.name
        path = self._repository.download(name, self._snapshot.commit, self.file)
        with self._repository.explaining_failures():
            self._snapshot.remove_abandoned_part_files(self.etag)
            if flaw := self._find_flaw(path):
                self._snapshot.discard(name)
                raise StartError(f"{name} of {self._repository.name} {flaw}", exit_code=EXIT_TEMPORARY)

    def _find_flaw(self, path: Path) -> str | None:
        """The library checks a file's length if the server has told it, and nothing else."""
        if problem := describe_bad_download(path):
            return problem
        actual_size = path.stat().st_size
        if self._listed.size and actual_size != self._listed.size:
            return f"arrived with {actual_size:,} of {self._listed.size:,} bytes; download it again"
        was_fetched_here = self.file.received is not None
        if was_fetched_here and self._listed.sha256 and self._sha256(path) != self._listed.sha256:
            return "arrived with a wrong checksum; download it again"
        return None

    def _sha256(self, path: Path) -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(_HASH_CHUNK_BYTES):
                digest.update(chunk)
                self._progress.show_life()
        return digest.hexdigest()


def download_weights(
    repository: Repository, snapshot: Snapshot, files: Sequence[ListedFile], progress: DownloadProgress
) -> None:
    with repository.explaining_failures():
        missing = [file for file in files if _must_fetch(snapshot, file.name)]
    downloads = [_WeightDownload(repository, snapshot, file, progress) for file in missing]
    with repository.explaining_failures():
        for download in downloads:
            snapshot.remove_abandoned_part_files(download.etag)
        _require_disk_space(snapshot, downloads)
    _run_all(downloads, progress)


def _must_fetch(snapshot: Snapshot, name: str) -> bool:
    """An empty file is what a failed download leaves, and is removed."""
    path = snapshot.folder / name
    if path.exists() and path.stat().st_size == 0:
        snapshot.discard(name)
    return not path.exists()


def _require_disk_space(snapshot: Snapshot, downloads: Sequence[_WeightDownload]) -> None:
    needed = sum(download.file.size - download.bytes_done() for download in downloads if download.file.size)
    free = snapshot.free_bytes()
    if needed > free:
        raise OSError(errno.ENOSPC, f"it needs {size(needed)} more, and {size(free)} is free")


def _run_all(downloads: Sequence[_WeightDownload], progress: DownloadProgress) -> None:
    """Raises the first failure at once. The other transfers end with the process."""
    progress.begin(_total_bytes(downloads))
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        running = {pool.submit(download.run) for download in downloads}
        while running:
            finished, running = wait(running, timeout=IDLE_TICK, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            bytes_done = sum(download.bytes_done() for download in downloads)
            progress.show_bytes(bytes_done, _total_bytes(downloads))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _total_bytes(downloads: Sequence[_WeightDownload]) -> int:
    """The total is 0, for unknown, until every file's size is known."""
    sizes = [download.file.size or 0 for download in downloads]
    return sum(sizes) if all(sizes) else 0
