"""What the installed torch was built for, found without importing it here."""

import hashlib
import importlib.util
import json
import os
import runpy
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import StartError
from launcher.preflight.ask_python import Helper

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


def architectures(helper: Helper) -> list[str]:
    """Asking costs an import of torch, so the answer is kept for as long as that installation is."""
    installed = _version_file()
    key = hashlib.sha256(f"{installed} {installed.stat().st_mtime_ns} {versions()}".encode()).hexdigest()[:16]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # unlike Path.home, it never raises
    kept = Path(home, "shardkeeper", f"torch-{key}.json")
    with suppress(OSError, ValueError, TypeError):
        return [str(each) for each in json.loads(kept.read_bytes())]
    found = helper.ask("importing torch", "-c", _ASK).split()
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(found))
    return found
