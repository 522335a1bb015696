"""shardkeeper's command and its Python API. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from shard_proto import VERSION as __version__

if TYPE_CHECKING:
    from launcher.client import Client, ClientError, Result
    from launcher.embedded.pipeline import Pipeline, pipeline
    from launcher.errors import StartError

__all__ = ["Client", "ClientError", "Pipeline", "Result", "StartError", "__version__", "pipeline"]
_HOMES = {"Pipeline": "embedded.pipeline", "pipeline": "embedded.pipeline", "StartError": "errors"}


def __getattr__(name: str) -> Any:
    # On demand, since the supervisor lives in this package too and must not load gRPC.
    if name in __all__:
        return getattr(importlib.import_module(f"launcher.{_HOMES.get(name, 'client')}"), name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")
