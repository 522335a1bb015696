"""shardkeeper's command and its Python API. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from shard_proto import VERSION as __version__

if TYPE_CHECKING:
    from launcher.client import Client, ClientError, Result
    from launcher.embedded.pipeline import Pipeline, pipeline
    from launcher.errors import StartError

__all__ = ["Client", "ClientError", "Pipeline", "Result", "StartError", "__version__", "pipeline"]
_MODULES = {
    "Client": "launcher.client",
    "ClientError": "launcher.client",
    "Result": "launcher.client",
    "Pipeline": "launcher.embedded.pipeline",
    "pipeline": "launcher.embedded.pipeline",
    "StartError": "launcher.errors",
}


def __getattr__(name: str) -> Any:
    """Imports on demand, because the supervisor lives in this package too and must not load gRPC."""
    if name not in _MODULES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
