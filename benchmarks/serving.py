"""Starts a real server for a benchmark, and takes the measurements that several benchmarks share.

Nothing here imports torch. A benchmark that did would share its pages with the shards, and so lower their PSS.
"""

import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.server import Server

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The tests' server departs from the product's defaults in these settings. None restores each default.
_PRODUCT_DEFAULTS = {"supervisor.spares": None, "shards.device": None, "shards.threads": None}

_KILLED_PROMPT = "Once upon a time"
_KILLED_PARAMETERS: dict[str, Any] = {"max_tokens": 24, "seed": 1, "ignore_eos": True}
_PIECES_BEFORE_KILL = 4


class Recovery(NamedTuple):
    pause: float  # the stream's longest wait between two pieces, in seconds
    text: str


@contextmanager
def serving(model: str | Path, settings: Mapping[str, object] | None = None, **options: Any) -> Iterator[Server]:
    """A server that is ready. It has the product's defaults apart from `settings`, and `options` are `Server`'s."""
    all_settings = {**_PRODUCT_DEFAULTS, **(settings or {})}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(model, Path(folder), all_settings, quiet=True, **options) as server,
    ):
        yield server.wait_ready()


def tree_megabytes(server: Server) -> float:
    """The PSS of all the server's processes, which counts a page that they share only once."""
    total_bytes: int = sum(process.memory_full_info().pss for process in server.processes())
    return total_bytes / 1e6


def longest_gap(arrivals: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(arrivals))


def recover_from_kill(server: Server) -> Recovery:
    """Waits for a spare, and then kills the shard in the middle of a short stream."""
    server.wait_spares()
    shard_pid = server.shard()["pid"]
    arrivals = []
    text = ""
    for piece in server.client.stream(_KILLED_PROMPT, **_KILLED_PARAMETERS):
        arrivals.append(time.perf_counter())
        text += piece.text
        if len(arrivals) == _PIECES_BEFORE_KILL:
            os.kill(shard_pid, signal.SIGKILL)
    return Recovery(longest_gap(arrivals), text)


def text_without_kill(server: Server) -> str:
    """What the stream of `recover_from_kill` says when nothing disturbs it."""
    text: str = server.client.generate(_KILLED_PROMPT, **_KILLED_PARAMETERS).text
    return text
