"""A copy of our own packages in the launcher's memory, from which every child runs. See launcher/snapshot_runner.py."""

import importlib.util
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from launcher import snapshot_runner
from launcher.supervisor import keeper
from launcher.supervisor.processes.memory_file import MemoryFile

_PACKAGES = ("launcher", "shard", "shard_kernels", "shard_proto")
_DATA_SUFFIXES = (".so", ".cpp", ".h", ".html", ".css", ".js", ".svg")  # of the CPU kernels and the status page
_PR_SET_DUMPABLE = 4


class Scripts(NamedTuple):
    """Paths to give to Python."""

    keeper: str
    runner: str  # takes the name of a module, and its arguments


@cache
def take_snapshot() -> Scripts:
    """The first call reads the disk. The copy lasts as long as this process."""
    keeper.prctl(_PR_SET_DUMPABLE, 1)  # a Python with file capabilities would keep its children out of its /proc folder
    data = bytearray()
    extents = {}
    modules = {}
    for path, module in _own_files():
        contents = path.read_bytes()
        extents[str(path)] = (len(data), len(contents))
        data += contents
        if module:
            modules[module] = str(path)
    data_file = MemoryFile.create("snapshot", bytes(data))

    call = f"main({data_file.path!r}, {extents!r}, {modules!r})\n"
    runner = MemoryFile.create("runner", Path(snapshot_runner.__file__).read_bytes() + call.encode())
    keeper_script = MemoryFile.create("keeper", Path(keeper.__file__).read_bytes())
    return Scripts(keeper_script.path, runner.path)


def _own_files() -> Iterator[tuple[Path, str | None]]:
    """Each with the name of its module, if it is one."""
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin, "the packages are installed together"
        root = Path(spec.origin).parent
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            parts = (package, *Path(folder).relative_to(root).parts)
            for name in names:
                stem, suffix = os.path.splitext(name)
                if suffix == ".py":
                    yield Path(folder, name), ".".join(parts if stem == "__init__" else (*parts, stem))
                elif suffix in _DATA_SUFFIXES:
                    yield Path(folder, name), None
