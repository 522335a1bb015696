"""What the router and a helper's fork say to each other: a task, and then its reply. Each is a pickle after its length.

Both run the same code as the same user, which the helper checks, so a pickle is safe here.
"""

import pickle
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from launcher.config.schema import ServerConfig

LENGTH = struct.Struct("<Q")


class Budget(NamedTuple):
    cpu_seconds: float  # not of the wall clock, by which a busy machine would refuse a harmless request
    memory_bytes: int


class Task(NamedTuple):
    work: Callable[..., Any]  # a `Work`; with no generation, it takes only the body
    body: bytes
    generation: int | None
    limits: ServerConfig
    fetched: Mapping[int, bytes]
    budget: Budget
    plan: bytes | None  # for a fork that may not know the generation yet


class OverBudget(Exception):
    """Its message completes "preparing this request ..."."""


class Reply(NamedTuple):
    result: Any = None
    error: Exception | None = None


def encode(message: Task | Reply) -> list[bytes]:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return [LENGTH.pack(len(data)), data]
