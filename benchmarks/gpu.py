"""Decode, prefill and recovery on one GPU, with random weights in the shapes of an 8B Llama. No download.

The limits are measured on the same card: the rate at which it reads a large tensor, and a large matrix product.
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from benchmarks import random_model
from benchmarks.supervision import DEFAULTS, pause_after_kill
from launcher.bench.load import Target, Workload
from tests.support.server import Server

_PREFILL = 4096


def _seconds(work: Callable[[], object]) -> float:
    for repeats in (3, 20):  # the first pass warms up
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def limits() -> tuple[float, float]:
    """Bytes and floating-point operations a second."""
    block = torch.ones(1 << 29, device="cuda")
    dtype = torch.float16 if torch.cuda.get_device_capability() >= (7, 0) else torch.float32
    matrix = torch.randn(8192, 8192, device="cuda", dtype=dtype)
    return block.nbytes / _seconds(block.sum), 2 * 8192**3 / _seconds(lambda: matrix @ matrix)


def measure(settings: dict[str, object], folder: Path, bandwidth: float, matrix_rate: float, device: str) -> None:
    parameters = random_model.write(settings, folder / "model")
    table = int(str(settings["vocab_size"])) * int(str(settings["hidden_size"]))
    in_layers = parameters - table * (1 if settings.get("tie_word_embeddings") else 2)
    options = {**DEFAULTS, "shards.device": device, "shards.replicas": 1, "shards.tensor_parallel": 1}
    options["shards.speculate"] = 0  # random weights repeat themselves
    with closing(Server(folder / "model", folder, options, quiet=True)) as server:
        target, rng = Target(server.wait_ready().url, None, None), random.Random(0)
        server.wait_spares()
        decode, prefill = (
            [target.run(work, work.prompts(rng)) for _ in range(3)]
            for work in (Workload(1, 1, 16, 256), Workload(1, 1, _PREFILL, 1))
        )
        decoded = 1000 / median(each.itl_ms_p50 or 0 for each in decode)
        prefilled = median(each.input_tokens_per_second for each in prefill)
        read, computed = decoded * 2 * (in_layers + table) / bandwidth, prefilled * 2 * in_layers / matrix_rate
        print(f"limits: {bandwidth / 1e9:.0f} GB/s, {matrix_rate / 1e12:.1f} TFLOP/s")
        print(f"back end: {server.shard()['attention']}")
        print(f"decode: {decoded:.0f} tokens/s, {read:.0%} of the bandwidth (target 80%)")
        print(f"prefill: {prefilled:.0f} tokens/s, {computed:.0%} of the matrix rate (target 60%)")
        print(f"recovery from a SIGKILL: {pause_after_kill(server):.1f} s")


def main() -> None:
    if not torch.cuda.is_available():
        print("GPU benchmark skipped: it needs an NVIDIA GPU and a CUDA build of torch")
        sys.exit(0)
    bandwidth, matrix_rate = limits()
    torch.cuda.empty_cache()
    size = "8b" if torch.cuda.mem_get_info()[0] > 21e9 else "1b"
    print(f"{torch.cuda.get_device_name()}, shapes of a {size.upper()} Llama")
    with tempfile.TemporaryDirectory() as folder:
        measure(random_model.SHAPES[size], Path(folder), bandwidth, matrix_rate, "cuda")


if __name__ == "__main__":
    main()
