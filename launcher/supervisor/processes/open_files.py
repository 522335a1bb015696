"""The limit on open files, and how much of it clients' connections may take."""

import resource
from functools import cache
from typing import NamedTuple

_WANTED = 1 << 20
# Beside the connections, which both of them hold, each of these needs descriptors to start children or reach shards.
_KEPT_FOR_THE_SUPERVISOR = 256
_KEPT_FOR_THE_ROUTER = 128
_FEWEST_CONNECTIONS = 16


class Limit(NamedTuple):
    given: int  # the soft limit that the launcher was started with. Workers get it, since they may use select().
    raised: int


class ConnectionLimits(NamedTuple):
    http: int
    grpc: int


@cache
def raise_limit() -> Limit:
    """Raises the soft limit, for this process and its children, as far as the hard one allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return Limit(soft, raised)


def connection_limits(wanted: int, open_files: int) -> ConnectionLimits:
    """Each port gets as many as are wanted, if there are descriptors for that."""
    http = min(wanted, max(_FEWEST_CONNECTIONS, open_files - _KEPT_FOR_THE_SUPERVISOR))
    grpc = min(wanted, max(_FEWEST_CONNECTIONS, open_files - _KEPT_FOR_THE_ROUTER - http))
    return ConnectionLimits(http, grpc)
