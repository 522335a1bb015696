"""What the installed torch was built for, found without importing it here."""

import hashlib
import importlib.util
import json
import os
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import StartError
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK, Progress

# Private, but get_arch_list() initialises the driver in some releases, and returns nothing if that fails.
_ASK = "import torch; print(); print(torch._C._cuda_getArchFlags() or '')"


def _version_file() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise StartError("torch is not installed in this Python environment; reinstall shardkeeper")
    return Path(spec.origin).with_name("version.py")


def versions() -> dict[str, Any]:
    values = runpy.run_path(str(_version_file()))
    return {"torch_version": values["__version__"], "torch_cuda": values["cuda"]}


def architectures(progress: Progress, patience: float) -> list[str]:
    """Asking costs an import of torch, so the answer is kept for as long as that installation is."""
    installed = _version_file()
    key = hashlib.sha256(f"{installed} {installed.stat().st_mtime_ns} {versions()}".encode()).hexdigest()[:16]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # unlike Path.home, it never raises
    kept = Path(home, "shardkeeper", f"torch-{key}.json")
    with suppress(OSError, ValueError, TypeError):
        return [str(each) for each in json.loads(kept.read_bytes())]
    found = _ask_torch(progress, patience)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(found))
    return found


def _ask_torch(progress: Progress, patience: float) -> list[str]:
    child = subprocess.Popen([sys.executable, "-P", "-c", _ASK], stdout=subprocess.PIPE, text=True)
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        progress.advance()  # the wait has a deadline of its own
        with suppress(subprocess.TimeoutExpired):
            output = child.communicate(timeout=IDLE_TICK)[0]
            if child.returncode:
                raise StartError(f"`import torch` fails with status {child.returncode}; its output is in the log above")
            return output.splitlines()[-1].split()
    raise StartError(f"`import torch` did not finish in {patience:g} s", exit_code=EXIT_TEMPORARY)
