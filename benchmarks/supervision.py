"""What supervision costs and how quickly it recovers: python -m benchmarks.supervision [MODEL]"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from tests.support.server import Server

DEFAULTS = dict.fromkeys(("supervisor.spares", "shards.device", "shards.threads"))
_ROUNDS = 7
_IDLE_SECONDS = 20


def import_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - began


def pause_after_kill(server: Server) -> float:
    """The longest wait between two tokens of a short stream whose shard is killed."""
    server.wait_spares()
    pid, arrivals = server.shard()["pid"], []
    for _ in server.client.stream("Once upon a time", max_tokens=24, ignore_eos=True):
        arrivals.append(time.perf_counter())
        if len(arrivals) == 4:
            os.kill(pid, signal.SIGKILL)
    return max(later - earlier for earlier, later in pairwise(arrivals))


def start_to_first_token(model: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with closing(Server(model, Path(folder), DEFAULTS, quiet=True)) as server:
            server.wait_event("ready")
            server.post("/v1/completions", prompt="Hello", max_tokens=1).raise_for_status()
            return time.perf_counter() - began


def _paired(name: str, pairs: list[tuple[float, float]]) -> None:
    own, bare = zip(*pairs, strict=True)
    ratio = median(mine / theirs for mine, theirs in pairs)
    print(f"{name}: {median(own):.2f} s, {ratio:.2f} of a bare import of torch ({median(bare):.2f} s)")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    _paired("start to first token", [(start_to_first_token(model), import_seconds()) for _ in range(_ROUNDS)])
    with tempfile.TemporaryDirectory() as folder, closing(Server(model, Path(folder), DEFAULTS, quiet=True)) as server:
        server.wait_ready().wait_spares()
        subprocess.run(
            [sys.executable, "-m", "launcher", "bench", "--url", server.url, "--concurrency=16", "--rounds=1"],
            check=True,
            capture_output=True,
        )
        tree = server.processes()
        memory = sum(each.memory_full_info().pss for each in tree)
        print(f"memory of the tree after 16 streams (PSS): {memory / 1e6:.0f} MB")
        print(f"memory of the supervisor (RSS): {psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f} MB")
        before = sum(sum(each.cpu_times()[:2]) for each in tree)
        time.sleep(_IDLE_SECONDS)
        used = sum(sum(each.cpu_times()[:2]) for each in tree) - before
        print(f"idle, the tree uses {used / _IDLE_SECONDS:.2%} of a core")
        pauses = [(pause_after_kill(server), (server.wait_spares(), import_seconds())[1]) for _ in range(_ROUNDS)]
        _paired("pause after a SIGKILL", pauses)


if __name__ == "__main__":
    main(*sys.argv[1:])
