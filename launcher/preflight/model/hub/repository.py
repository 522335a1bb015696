"""The calls to huggingface_hub for one model. Each turns a failure of the hub or the disk into a StartError."""

import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from launcher.errors import StartError
from launcher.preflight.model.hub.cache import Snapshot
from launcher.preflight.model.hub.errors import explain_failure, is_hub_or_disk_failure
from launcher.preflight.model.hub.http_client import install_http_client
from launcher.preflight.model.hub.progress import DownloadProgress, FileProgress

# The library reports progress once for each chunk. With its own 10 MiB, a slow link would look like a stall.
_CHUNK_BYTES = 64 * 1024
_PEEK_TIMEOUT = 3.0  # seconds
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class ListedFile:
    """A mirror may give neither the size nor the checksum."""

    name: str
    size: int | None
    sha256: str | None


@dataclass(frozen=True)
class Listing:
    commit: str | None
    files: dict[str, ListedFile]


def is_offline() -> bool:
    """Whether HF_HUB_OFFLINE forbids asking the hub."""
    return constants.is_offline_mode()


class Repository:
    def __init__(
        self, name: str, revision: str | None, progress: DownloadProgress, *, is_adapter: bool = False
    ) -> None:
        self.name = name
        self._is_adapter = is_adapter
        self._revision = revision
        self._progress = progress

    def connect(self) -> None:
        """Sets the library up. This comes before the first request, and a complete cache does without it."""
        self._progress.begin()
        constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
        # The library's records reach our log by themselves. Its own handler would print each a second time.
        logging.getLogger("huggingface_hub").handlers.clear()
        install_http_client(self._progress)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Only calls to the hub and work on the cache belong inside, so that nothing else is blamed on them."""
        try:
            yield
        except Exception as error:
            if not is_hub_or_disk_failure(error):
                raise
            raise explain_failure(error, self.name, self._revision, is_adapter=self._is_adapter) from None

    def cached_snapshot(self) -> Snapshot | None:
        """Does not ask the hub."""
        with self.explaining_failures():
            config_file = hf.try_to_load_from_cache(self.name, "config.json", revision=self._revision)
        if isinstance(config_file, str):
            return Snapshot(Path(config_file).parent)
        return None

    def referenced_snapshot(self) -> Snapshot | None:
        """Like `cached_snapshot`, for a repository that may have no config.json."""
        commit = self._revision or ""
        with self.explaining_failures():
            reference = self._reference_file()
        with suppress(OSError, ValueError):
            commit = reference.read_text().strip()
        return self._snapshot(commit) if _COMMIT.fullmatch(commit) else None

    def open_snapshot(self, listing: Listing, any_name: str) -> Snapshot:
        """Makes the folder of the listed commit. A mirror may tell the commit only with a file."""
        commit = listing.commit or self.file_metadata(any_name, self._revision).commit_hash or ""
        if not _COMMIT.fullmatch(commit):
            raise StartError(f"{constants.ENDPOINT} does not tell the commit of {self.name}; check HF_ENDPOINT")
        with self.explaining_failures():
            snapshot = self._snapshot(commit)
            snapshot.folder.mkdir(parents=True, exist_ok=True)
        return snapshot

    def refer_to(self, snapshot: Snapshot) -> None:
        """Lets a later start find the snapshot offline. The library does so only for a file fetched by revision."""
        if self._revision != snapshot.commit:
            reference = self._reference_file()
            with suppress(OSError):  # A cache that is read-only has served all the same.
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(snapshot.commit)

    def _cache_folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"))

    def _snapshot(self, commit: str) -> Snapshot:
        return Snapshot(self._cache_folder() / "snapshots" / commit)

    def _reference_file(self) -> Path:
        return self._cache_folder() / "refs" / (self._revision or constants.DEFAULT_REVISION)

    def list_files(self, revision: str | None) -> Listing:
        ask = partial(hf.HfApi().model_info, self.name, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with self.explaining_failures():
            try:
                info = ask(files_metadata=True)
            except KeyError:  # A mirror has given only some of a file's metadata.
                info = ask()
        files = {}
        for sibling in info.siblings or []:
            sha256 = sibling.lfs.sha256 if sibling.lfs else None
            files[sibling.rfilename] = ListedFile(sibling.rfilename, sibling.size, sha256)
        return Listing(info.sha, files)

    def list_files_within(self, seconds: float, revision: str) -> Listing:
        """Asks once, from a thread that can be abandoned, because no timeout covers the look-up of a host name."""
        answer: Future[Listing] = Future()

        def ask() -> None:
            try:
                answer.set_result(self.list_files(revision))
            except Exception as error:
                answer.set_exception(error)

        install_http_client(self._progress, retries=False)
        threading.Thread(target=ask, daemon=True).start()
        self._progress.wait_for(answer, seconds)
        if not answer.done():
            raise explain_failure(TimeoutError(f"no answer in {seconds:g} s"), self.name, self._revision)
        install_http_client(self._progress)
        return answer.result()

    def file_metadata(self, name: str, commit: str | None) -> hf.HfFileMetadata:
        with self.explaining_failures():
            url = hf.hf_hub_url(self.name, name, revision=commit)
            return hf.get_hf_file_metadata(url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def read_start(self, name: str, commit: str, count: int) -> bytes:
        """The first bytes of a file. No more are read from a server that ignores the range."""
        headers = {**build_hf_headers(), "Range": f"bytes=0-{count - 1}"}
        with self.explaining_failures():
            url = hf.hf_hub_url(self.name, name, revision=commit)
            with hf.get_session().stream("GET", url, headers=headers, timeout=_PEEK_TIMEOUT) as response:
                hf_raise_for_status(response)
                return bytes(next(response.iter_bytes(count), b""))

    def download(self, name: str, revision: str | None, file_progress: FileProgress | None = None) -> Path:
        """Returns the file's path in its snapshot. If another process is fetching the file, this waits for it."""
        bar_class: Any = self._progress.bar_class(file_progress or FileProgress())
        with self.explaining_failures():
            path = hf.hf_hub_download(self.name, name, revision=revision, tqdm_class=bar_class)
        return Path(path)
