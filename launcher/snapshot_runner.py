"""Runs a module, as `python -m` would, with our own packages as they were when the launcher started.

The launcher keeps this file in memory, with a call of `main` after it, and starts its children with that. So an upgrade
on the disk changes nothing for a running server. It may import only the standard library.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from types import CodeType

RUNNER_VARIABLE = "SHARDKEEPER_RUNNER"  # the path of this script, for a child that starts a child of its own


class _Snapshot:
    """A finder for the import system."""

    def __init__(self, data_file: str, extents: dict[str, tuple[int, int]], modules: dict[str, str]) -> None:
        self._data_file = data_file
        self._extents = extents  # by path, the offset and the size of a file's bytes
        self._modules = modules  # by name, the path of each

    def read(self, path: str) -> bytes:
        if path not in self._extents:
            raise FileNotFoundError(path)
        offset, size = self._extents[path]
        with open(self._data_file, "rb") as data:
            return os.pread(data.fileno(), size, offset)

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self._modules:
            return None
        path = self._modules[name]
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, self))


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, snapshot: _Snapshot) -> None:
        super().__init__(name, path)
        self._snapshot = snapshot

    def get_data(self, path: str) -> bytes:
        return self._snapshot.read(path)

    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        on_disk = importlib.machinery.SourceFileLoader(fullname, self.path)
        with contextlib.suppress(Exception):  # a file that is being replaced can be missing, or anything
            if on_disk.get_data(self.path) == source:
                return on_disk.get_code(fullname)  # which has cached bytecode

        import linecache  # Triton compiles a kernel from the lines that it finds there, and tracebacks quote them

        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = (len(source), None, lines, self.path)
        return self.source_to_code(source, self.path)


def main(data_file: str, extents: dict[str, tuple[int, int]], modules: dict[str, str]) -> None:
    before_the_disk = sys.meta_path.index(importlib.machinery.PathFinder)
    sys.meta_path.insert(before_the_disk, _Snapshot(data_file, extents, modules))
    os.environ[RUNNER_VARIABLE] = sys.argv.pop(0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
