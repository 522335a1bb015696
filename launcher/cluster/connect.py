"""Joins a running Ray cluster as a driver."""

import logging
import os
import signal
import socket
from urllib.parse import urlsplit

from launcher.errors import StartError
from shard_proto.child import EXIT_TEMPORARY

_CONNECT_TIMEOUT = 5


def connect(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            _check_reachable(address)
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except Exception as error:  # Ray has many kinds: for a version, a token, a missing node
        reason = str(error).strip().rstrip(".")
        raise StartError(
            f"cannot join the Ray cluster at cluster.ray_address = {address}: {reason}. "
            "The launcher must run on one of its nodes",
            exit_code=EXIT_TEMPORARY,
        ) from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would end this process in the middle of a drain


def _check_reachable(address: str) -> None:
    parts = urlsplit(address if "://" in address else f"//{address}")
    socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT).close()


def node_resources(address: str) -> list[dict[str, float]]:
    connect(address)
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
