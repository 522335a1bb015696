"""Decode, prefill and recovery on one GPU, with random weights in the shapes of an 8B Llama. No download.

The limits are measured on the same card: the rate at which it reads a large tensor, and a large matrix product.
"""

import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks import random_model
from benchmarks.serving import recover_from_kill, serving
from launcher.bench.figures import Figures
from launcher.bench.load import Target, Workload
from shard_kernels.interface import Backend, BackendSettings, Linear
from shard_kernels.packed.scheme import FP4_LEVELS, INT4, INT8, Scheme
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.packed.weight import stack
from shard_kernels.self_test import create_backend
from shard_kernels.weights import FloatWeight, Weight

_DECODE = Workload(concurrency=1, requests=1, input_tokens=16, output_tokens=256)
_BATCH = Workload(concurrency=64, requests=64, input_tokens=16, output_tokens=256)
_PREFILL = Workload(concurrency=1, requests=1, input_tokens=4096, output_tokens=1)
_ROUNDS = 3

_SCHEMES = {
    "int8": INT8,
    "FP8": Scheme(8, 128, "float32", is_fp8=True),
    "int4": INT4,
    "AWQ": Scheme(4, 128, "float16", has_zeros=True),
    "NVFP4": Scheme(4, 16, "float8_e4m3fn", table=FP4_LEVELS, has_row_scales=True),
}
_PRODUCT_ROWS = (1, 64, 2048)
_PRODUCT_SHAPE = (65_536, 4096)  # outputs and inputs: beyond any card's cache, and long enough to hide a launch
_RANDOM_OUTPUTS = 256  # which are repeated
_FIRST_WITH_TRITON = (8, 0)

_WARM_UP_REPEATS = 3
_TIMED_REPEATS = 20
_LARGE_TENSOR_FLOATS = 1 << 29
_MATRIX_SIZE = 8192
_FIRST_WITH_TENSOR_CORES = (7, 0)  # a compute capability
_FREE_BYTES_FOR_8B = 21e9  # with less, the shapes are those of a 1B Llama

_BYTES_PER_WEIGHT = 2
_FLOPS_PER_MULTIPLY_ADD = 2


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def _seconds_per_call(work: Callable[[], object]) -> float:
    for _ in range(_WARM_UP_REPEATS):
        work()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(_TIMED_REPEATS):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / _TIMED_REPEATS


def measure_limits() -> Limits:
    large_tensor = torch.ones(_LARGE_TENSOR_FLOATS, device="cuda")
    bytes_per_second = large_tensor.nbytes / _seconds_per_call(large_tensor.sum)

    has_tensor_cores = torch.cuda.get_device_capability() >= _FIRST_WITH_TENSOR_CORES
    dtype = torch.float16 if has_tensor_cores else torch.float32
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, device="cuda", dtype=dtype)
    flops = _FLOPS_PER_MULTIPLY_ADD * _MATRIX_SIZE**3
    return Limits(bytes_per_second, flops / _seconds_per_call(lambda: matrix @ matrix))


def measure_products(
    backend: Backend, shape: tuple[int, int], time_of: Callable[[Callable[[], object]], float]
) -> None:
    """Prints how long a product with each kind of packed matrix takes, beside that with 16-bit weights."""
    outputs, inputs = shape
    device = backend.settings.device

    def seconds_by_rows(weight: Weight) -> list[float]:
        product = backend.linear(Linear([weight]))
        batches = [torch.randn(rows, inputs, device=device, dtype=backend.settings.dtype) for rows in _PRODUCT_ROWS]
        return [time_of(partial(product, batch)) for batch in batches]

    of_floats = seconds_by_rows(FloatWeight(torch.randn(shape, device=device, dtype=torch.float16)))
    print(f"16-bit product of {_PRODUCT_ROWS} rows:", ", ".join(f"{1e3 * each:.2f} ms" for each in of_floats))
    for name, scheme in _SCHEMES.items():
        part = pack_whole(random_quantised(scheme, _RANDOM_OUTPUTS, inputs, torch.Generator())).to(device)
        weight = stack([part] * (outputs // _RANDOM_OUTPUTS))
        assert weight
        ratios = [floats / packed for floats, packed in zip(of_floats, seconds_by_rows(weight), strict=True)]
        print(f"{name} product:", ", ".join(f"{ratio:.2f}" for ratio in ratios), "times as fast")


def _default_backend() -> Backend:
    capability = torch.cuda.get_device_capability()
    has_triton = capability >= _FIRST_WITH_TRITON
    is_narrow = capability < _FIRST_WITH_TENSOR_CORES
    dtype = torch.float32 if is_narrow else torch.float16
    settings = BackendSettings(
        torch.device("cuda"), dtype, torch.float16, 16, triton=has_triton, narrow_products=is_narrow
    )
    return create_backend("triton" if has_triton else "sdpa", settings)


def measure(model_config: dict[str, Any], folder: Path, limits: Limits, device: str) -> None:
    """Writes a model into `folder`, serves it, and prints its speeds as shares of the limits."""
    parameters = random_model.write(model_config, folder, device)
    head_parameters = model_config["vocab_size"] * model_config["hidden_size"]
    embedding_parameters = 0 if model_config.get("tie_word_embeddings") else head_parameters
    layer_parameters = parameters - head_parameters - embedding_parameters
    # A decode step reads all but the embeddings. In a prefill, the head computes only the last token.
    bytes_per_decoded_token = _BYTES_PER_WEIGHT * (layer_parameters + head_parameters)
    flops_per_prefilled_token = _FLOPS_PER_MULTIPLY_ADD * layer_parameters

    torch.cuda.empty_cache()
    settings = {
        "shards.device": device,
        "shards.replicas": 1,
        "shards.tensor_parallel": 1,
        "shards.speculate": 0,  # random weights repeat themselves
    }
    with serving(folder, settings) as server:
        target = Target(server.url, None, None)
        rng = random.Random(0)

        def rounds(workload: Workload) -> list[Figures]:
            return [target.run(workload, workload.prompts(rng)) for _ in range(_ROUNDS)]

        print(f"limits: {limits.bytes_per_second / 1e9:.0f} GB/s, {limits.flops_per_second / 1e12:.1f} TFLOP/s")
        print(f"back end: {server.shard()['attention']}")
        server.wait_spares()

        rate = median(figures.output_tokens_per_second for figures in rounds(_DECODE))
        share = rate * bytes_per_decoded_token / limits.bytes_per_second
        print(f"1 stream: {rate:.0f} tokens/s, {share:.0%} of the bandwidth (target 85%)")

        rate = median(figures.output_tokens_per_second for figures in rounds(_BATCH))
        print(f"64 streams: {rate:.0f} tokens/s (target 6,000 on an H100)")

        rate = median(figures.input_tokens_per_second for figures in rounds(_PREFILL))
        share = rate * flops_per_prefilled_token / limits.flops_per_second
        print(f"prefill: {rate:.0f} tokens/s, {share:.0%} of the matrix rate (target 60%)")

        print(f"pause after a kill: {recover_from_kill(server).pause:.1f} s (target 3 s)")
        print(f"remedies: {server.status()['remedies'] or 'none'}")


def main() -> None:
    if not torch.cuda.is_available():
        print("GPU benchmark skipped: it needs an NVIDIA GPU and a CUDA build of torch")
        return
    limits = measure_limits()
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()
    size = "8b" if free_bytes > _FREE_BYTES_FOR_8B else "1b"
    print(f"{torch.cuda.get_device_name()}, shapes of a {size.upper()} Llama")
    with tempfile.TemporaryDirectory() as folder:
        measure(random_model.SHAPES[size], Path(folder), limits, "cuda")
    measure_products(_default_backend(), _PRODUCT_SHAPE, _seconds_per_call)


if __name__ == "__main__":
    main()
