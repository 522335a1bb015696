"""Downloads into the Hugging Face cache.

Weights are streamed here and only filed by huggingface_hub, whose own download starts from zero after a restart.
"""

import errno
import fcntl
import hashlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status  # type: ignore[attr-defined]

from launcher.errors import StartError
from launcher.wording import size
from shard.checkpoint.errors import CheckpointError
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK, Phase, Progress

log = logging.getLogger(__name__)
_AT_ONCE = 4
_FRUITLESS_ATTEMPTS = 3


class Hub:
    def __init__(self, name: str, revision: str | None, progress: Progress) -> None:
        disable_progress_bars()
        self._name, self._revision, self._progress = name, revision, progress
        self._timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        self._lock = threading.Lock()

    def cached_folder(self) -> Path | None:
        found = hf.try_to_load_from_cache(self._name, "config.json", revision=self._revision)
        return Path(found).parent if isinstance(found, str) else None

    def fetch_small(self, choose: Callable[[list[str]], list[str]]) -> tuple[Path, list[str]]:
        """Returns the commit's folder, and the names of all its files."""
        info = hf.model_info(self._name, revision=self._revision, timeout=self._timeout)
        names, folder = [each.rfilename for each in info.siblings or []], Path(self._name)
        if "config.json" in names:  # by the revision's name, so that the cache can find it offline
            folder = self._file("config.json", self._revision).parent
        for name in choose(names) if "config.json" in names else []:
            self._file(name, folder.name)
            self._progress.advance()
        return folder, names

    def fetch_large(self, folder: Path, names: Sequence[str]) -> None:
        blobs = folder.parent.parent / "blobs"
        wanted = {}
        for name in (name for name in names if not (folder / name).exists()):
            url = hf.hf_hub_url(self._name, name, revision=folder.name)
            metadata = hf.get_hf_file_metadata(url, timeout=self._timeout)
            wanted[url] = blobs / Path(metadata.etag or name).name, metadata.size or 0
            self._progress.advance()
        total = sum(length for blob, length in wanted.values() if not blob.exists())
        needed = total - sum(_partial(blob).stat().st_size for blob, _ in wanted.values() if _partial(blob).exists())
        if needed > (free := shutil.disk_usage(blobs).free):
            raise OSError(errno.ENOSPC, f"it needs {size(needed)} more, and {size(free)} is free")
        self._progress.enter(Phase.DOWNLOADING, total)
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for done in as_completed([pool.submit(self._blob, url, *target) for url, target in wanted.items()]):
                done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        for name in names:
            self._file(name, folder.name)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        name, cache = self._name, constants.HF_HUB_CACHE
        try:
            yield
        except (StartError, CheckpointError):
            raise
        except errors.HFValidationError:
            raise StartError(f"model.id {name!r} is neither a folder nor a hub id of the form owner/name") from None
        except errors.GatedRepoError:
            raise StartError(
                f"{name} is gated: accept its terms on the hub, and set HF_TOKEN to that account's token"
            ) from None
        except errors.RevisionNotFoundError:
            raise StartError(f"{name} has no revision {self._revision!r}; check model.revision") from None
        except Exception as error:  # which HTTP library raises depends on the version of huggingface_hub
            status = getattr(getattr(error, "response", None), "status_code", None)
            number = getattr(error, "errno", None)
            if status in (401, 403, 404):
                problem = f"there is no folder {name}, and the hub has no such model that you may read (HTTP {status})"
                raise StartError(f"{problem}; check the spelling, or set HF_TOKEN if it is private") from None
            if number in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENOENT):
                raise StartError(
                    f"cannot write to the model cache {cache} ({error}); set HF_HOME to a writable folder"
                ) from None
            if number in (errno.ENOSPC, errno.EDQUOT):
                problem = f"the disk of {cache} is too full for {name} ({error}); free space, or set HF_HOME"
            else:
                reason = str(error).partition("\n")[0] or type(error).__name__
                problem = f"{constants.ENDPOINT} is unreachable or failing ({reason}), and {name} is not fully cached"
            raise StartError(problem, exit_code=EXIT_TEMPORARY) from None

    def _file(self, name: str, revision: str | None) -> Path:
        return Path(str(hf.hf_hub_download(self._name, name, revision=revision)))

    def _advance(self, count: int) -> None:
        with self._lock:
            self._progress.advance(count)

    def _blob(self, url: str, blob: Path, length: int) -> None:
        with _partial(blob).open("a+b", buffering=0) as file:
            self._wait_for_other_server(file)
            if blob.exists():
                _partial(blob).unlink(missing_ok=True)
                return
            digest, fruitless = hashlib.sha256(), 0
            file.seek(0)
            while chunk := file.read(1 << 22):
                digest.update(chunk)
                self._advance(len(chunk))
            while (before := file.tell()) < length:
                try:
                    for chunk in self._stream(url, before):
                        _write_all(file, chunk)
                        digest.update(chunk)
                        self._advance(len(chunk))
                    if file.tell() < length:
                        raise ConnectionError("the response ended early")
                except Exception as error:
                    fruitless = 0 if file.tell() > before else fruitless + 1
                    if fruitless == _FRUITLESS_ATTEMPTS or getattr(error, "errno", None) in (
                        errno.ENOSPC,
                        errno.EDQUOT,
                    ):
                        raise
                    log.warning("download interrupted; resuming", extra={"at_byte": file.tell(), "error": str(error)})
                    time.sleep(fruitless)
            if file.tell() != length or (len(blob.name) == 64 and digest.hexdigest() != blob.name):
                _partial(blob).unlink()
                raise ConnectionError(f"{url.rpartition('/')[2]} arrived with a wrong checksum")
            _partial(blob).rename(blob)

    def _stream(self, url: str, offset: int) -> Iterator[bytes]:
        headers = build_hf_headers() | {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
        with hf.get_session().stream(
            "GET", url, headers=headers, timeout=self._timeout, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else offset  # a server may ignore the range
            for chunk in response.iter_bytes():
                yield chunk[skip:]
                skip = max(0, skip - len(chunk))

    def _wait_for_other_server(self, file: BinaryIO) -> None:
        seen = 0
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if seen != (seen := os.fstat(file.fileno()).st_size):
                    self._advance(0)  # its progress is ours
                time.sleep(IDLE_TICK)
            except OSError:  # no locks on this file system; the checksum still guards the result
                return None


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.resumable")


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
