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
from launcher.preflight.ask_python import ChildInterpreter

# This function is private, but get_arch_list() initialises the driver in some releases, and returns nothing if
# that fails. The empty line parts the answer from whatever the import prints.
_PRINT_ARCHITECTURES = "import torch; print(); print(torch._C._cuda_getArchFlags() or '')"


def versions() -> dict[str, Any]:
    values = runpy.run_path(str(_version_file()))
    return {"torch_version": values["__version__"], "torch_cuda": values["cuda"]}


def architectures(interpreter: ChildInterpreter) -> list[str]:
    """The GPU architectures that torch has code for. Asking costs an import of torch, so the answer is cached."""
    cache_file = _cache_file()
    with suppress(OSError, ValueError, TypeError):
        return [str(name) for name in json.loads(cache_file.read_bytes())]
    found = interpreter.ask("importing torch", "-c", _PRINT_ARCHITECTURES).split()
    with suppress(OSError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(json.dumps(found))
    return found


def _version_file() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise StartError("torch is not installed in this Python environment; reinstall shardkeeper")
    return Path(spec.origin).with_name("version.py")


def _cache_file() -> Path:
    """Each installation of torch has a file of its own."""
    version_file = _version_file()
    installation = f"{version_file} {version_file.stat().st_mtime_ns} {versions()}"
    key = hashlib.sha256(installation.encode()).hexdigest()[:16]
    # Unlike Path.home(), expanduser() does not raise for a user who has no home.
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "shardkeeper", f"torch-{key}.json")
