"""Start, memory and the pause after a kill, for each version of a model: python -m benchmarks.quantised MODEL..."""

import argparse
import time
from statistics import median

from benchmarks.serving import recover_from_kill, serving, tree_megabytes

_KILLS = 3
_SETTINGS = {"shards.device": "cpu", "model.max_context": 8192}


def _measure(model: str, quantize: str) -> None:
    began = time.perf_counter()
    with serving(model, {**_SETTINGS, "model.quantize": quantize}) as server:
        start_seconds = time.perf_counter() - began
        server.client.generate("Hello", max_tokens=4)
        server.wait_spares()
        megabytes = tree_megabytes(server)
        weights = server.wait_event("plan")["weights"]
        pause = median(recover_from_kill(server).pause for _ in range(_KILLS))
    print(
        f"{model}, quantize = {quantize}: starts in {start_seconds:.1f} s; {megabytes:,.0f} MB (PSS) with {weights} "
        f"of weights; pauses for {pause:.2f} s after a kill",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    parser.add_argument("floats", help="a float checkpoint, which is also rounded")
    parser.add_argument("quantised", nargs="*", help="quantised versions of it")
    given = parser.parse_args()
    for quantize in ("none", "int8", "int4"):
        _measure(given.floats, quantize)
    for model in given.quantised:
        _measure(model, "none")


if __name__ == "__main__":
    main()
