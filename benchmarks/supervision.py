"""What supervision costs and how quickly it recovers: python -m benchmarks.supervision [MODEL]"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from statistics import median

import psutil

from benchmarks.pairs import Pairs
from benchmarks.serving import DEFAULT_MODEL, longest_gap, recover_from_kill, serving, tree_megabytes
from tests.support.server import LAUNCHER, Server

_ROUNDS = 7
_KILLS = 20
_EVENTS_BEFORE_KILL = 4
_IDLE_SECONDS = 20


def _seconds_to_import_torch() -> float:
    """The yardstick for the other times, since a start cannot avoid this import and a spare has already done it."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - began


def _seconds_to_first_token(model: str) -> float:
    began = time.perf_counter()
    with serving(model) as server:
        server.post("/v1/completions", prompt="Hello", max_tokens=1).raise_for_status()
        return time.perf_counter() - began


def _cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    all_times = [process.cpu_times() for process in processes]
    return sum(times.user + times.system for times in all_times)


def _print_beside_import(name: str, pairs: Pairs) -> None:
    print(
        f"{name}: {median(pairs.ours):.2f} s, "
        f"{pairs.median_ratio():.2f} of a bare import of torch ({median(pairs.theirs):.2f} s)"
    )


def _measure_start(model: str) -> None:
    pairs = Pairs()
    for _ in range(_ROUNDS):
        pairs.add(_seconds_to_first_token(model), _seconds_to_import_torch())
    _print_beside_import("start to first token", pairs)


def _measure_memory(server: Server) -> None:
    load = [*LAUNCHER, "bench", "--url", server.url, "--concurrency=16", "--rounds=1"]
    subprocess.run(load, check=True, capture_output=True)
    print(f"memory of the tree after 16 streams (PSS): {tree_megabytes(server):.0f} MB")
    supervisor = psutil.Process(server.process.pid)
    print(f"memory of the supervisor (RSS): {supervisor.memory_info().rss / 1e6:.0f} MB")


def _measure_idling(server: Server) -> None:
    tree = server.processes()
    before = _cpu_seconds(tree)
    time.sleep(_IDLE_SECONDS)
    used = _cpu_seconds(tree) - before
    print(f"idle, the tree uses {used / _IDLE_SECONDS:.2%} of a core")


def _measure_recovery(server: Server) -> None:
    pairs = Pairs()
    for _ in range(_KILLS):
        pause = recover_from_kill(server).pause
        server.wait_spares()  # or the new spare's import would slow the bare one
        pairs.add(pause, _seconds_to_import_torch())
    _print_beside_import("pause after a SIGKILL", pairs)
    worst = max(pairs.ours)
    print(f"the worst of {_KILLS}: {worst:.2f} s, {worst / median(pairs.theirs):.2f} of that import")


def _measure_takeover(server: Server) -> None:
    pauses = []
    for _ in range(_ROUNDS):
        router_pid = server.status()["router_pid"]
        body = {"prompt": "Once upon a time", "max_tokens": 24, "ignore_eos": True, "stream": True}
        arrivals = []
        with server.http.stream("POST", f"{server.url}/v1/completions", json=body) as response:
            for _ in filter(None, response.iter_lines()):
                arrivals.append(time.perf_counter())
                if len(arrivals) == _EVENTS_BEFORE_KILL:
                    os.kill(router_pid, signal.SIGKILL)
        pauses.append(longest_gap(arrivals))
    print(f"pause of an HTTP stream after a SIGKILL of the router: {median(pauses):.2f} s")


def main(model: str = DEFAULT_MODEL) -> None:
    _measure_start(model)
    with serving(model) as server:
        server.wait_spares()
        _measure_memory(server)
        _measure_idling(server)
        _measure_recovery(server)
        _measure_takeover(server)


if __name__ == "__main__":
    main(*sys.argv[1:])
