"""One commit of a model in the Hugging Face cache, which other servers and other tools may be using too.

<cache>/models--owner--name/refs/<revision>                  the commit that a branch or tag was last seen at
<cache>/models--owner--name/snapshots/<commit>/<file>        a link to the file's blob
<cache>/models--owner--name/blobs/<etag>                     the bytes
<cache>/models--owner--name/blobs/<etag>.<random>.incomplete a part-file, which one process is writing
<cache>/models--owner--name/shardkeeper/<commit>.json        our record of the names that the hub lists
<cache>/models--owner--name/trees/<commit>.json              the like, which snapshot_download() leaves
<cache>/.locks/models--owner--name/<etag>.lock               held by the process that is fetching that blob
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Some network file systems grant every lock, so a part-file must also have been idle for this many seconds.
_ABANDONED_AFTER = 5.0


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.commit = folder.name
        model_folder = folder.parent.parent
        self._blobs = model_folder / "blobs"
        self._locks = model_folder.parent / ".locks" / model_folder.name
        self._names_file = model_folder / "shardkeeper" / f"{self.commit}.json"
        self._tree_file = model_folder / "trees" / f"{self.commit}.json"

    def is_writable(self) -> bool:
        return os.access(self.folder, os.W_OK)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def recorded_names(self) -> list[str] | None:
        """The names of all the commit's files on the hub, if an earlier start or another tool has recorded them."""
        for record in (self._names_file, self._tree_file):
            with suppress(OSError, ValueError, TypeError, KeyError):
                return [str(name) for name in json.loads(record.read_bytes())["files"]]
        return None

    def record_names(self, names: Iterable[str]) -> None:
        """If the record is lost or damaged, the next start only asks the hub again."""
        with suppress(OSError):
            self._names_file.parent.mkdir(exist_ok=True)
            self._names_file.write_text(json.dumps({"files": list(names)}))

    def has_blob(self, etag: str) -> bool:
        return (self._blobs / etag).is_file()

    def discard(self, name: str) -> None:
        """Removes a file with its bytes, so that no tool takes it for a finished download."""
        path = self.folder / name
        path.resolve().unlink(missing_ok=True)
        path.unlink(missing_ok=True)

    def part_file_bytes(self, etag: str) -> int:
        """How far the process that last wrote to this blob has come."""
        parts = self._part_files(etag).values()
        if not parts:
            return 0
        return max(parts, key=lambda stat: stat.st_mtime).st_size

    def remove_abandoned_part_files(self, etag: str) -> None:
        """The library neither resumes nor removes what a killed process has left, which can be gigabytes."""
        with suppress(OSError), (self._locks / f"{etag}.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # This raises while any process fetches the blob.
            for path, stat in self._part_files(etag).items():
                if time.time() - stat.st_mtime > _ABANDONED_AFTER:
                    path.unlink()

    def _part_files(self, etag: str) -> dict[Path, os.stat_result]:
        parts = {}
        for path in self._blobs.glob("*.incomplete"):
            if path.name.startswith(f"{etag}."):
                with suppress(FileNotFoundError):  # It has just been finished.
                    parts[path] = path.stat()
        return parts
