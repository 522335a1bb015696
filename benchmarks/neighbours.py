"""What harmful clients and busy cores do to an ordinary request: python -m benchmarks.neighbours [MODEL]"""

import sys
import time
from statistics import median

import httpx

from benchmarks.pairs import Pairs
from benchmarks.serving import DEFAULT_MODEL, serving
from tests.support import harm
from tests.support.server import Server

_SECONDS_BESIDE_EACH = 8
_PAUSE_BETWEEN_REQUESTS = 0.2
_PAIRS = 9


def _seconds_to_answer(server: Server, tokens: int) -> float:
    """On a new connection, as a newcomer would have."""
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with httpx.Client(trust_env=False, verify=False, timeout=120) as client:
        began = time.perf_counter()
        client.post(f"{server.url}/v1/completions", json=body).raise_for_status()
        return time.perf_counter() - began


def _measure_harm(model: str) -> None:
    with serving(model) as server:
        server.wait_spares()
        print(f"2 tokens alone: {median(_seconds_to_answer(server, 2) for _ in range(_PAIRS)):.2f} s")
        for kind in harm.ALL:
            times = []
            with kind(server):
                deadline = time.monotonic() + _SECONDS_BESIDE_EACH
                while time.monotonic() < deadline:
                    times.append(_seconds_to_answer(server, 2))
                    time.sleep(_PAUSE_BETWEEN_REQUESTS)
            print(f"beside {kind.__name__}: median {median(times):.2f} s, worst {max(times):.2f} s", flush=True)
            server.wait(lambda: not server.metric("launcher_requests_live"))
        print(f"processes lost: {len(server.incidents())}")


def _measure_busy_cores(model: str) -> None:
    settings = {"supervisor.spares": 0, "shards.speculate": 0}
    with serving(model, settings) as default, serving(model, {**settings, "shards.threads": 1}) as one_thread:

        def compare(name: str) -> None:
            pairs = Pairs()
            for _ in range(_PAIRS):
                pairs.add(_seconds_to_answer(default, 32), _seconds_to_answer(one_thread, 32))
            times = f"{median(pairs.ours):.2f} s by default, {median(pairs.theirs):.2f} s with one thread"
            print(f"32 tokens on {name} cores: {times}; the ratio is {pairs.median_ratio():.2f}", flush=True)

        compare("free")
        with harm.busy_cores():
            compare("busy")


def main(model: str = DEFAULT_MODEL) -> None:
    _measure_busy_cores(model)
    _measure_harm(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
