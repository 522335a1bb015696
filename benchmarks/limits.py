"""The best that torch reaches on this machine's CPU, as a yardstick for the kernels: python -m benchmarks.limits"""

import timeit
from collections.abc import Callable

import torch

_ROUNDS = 15
_STREAMED_SHAPE = (1 << 17, 2048)  # a gigabyte, which no cache holds
_ROWS = 512
_INPUTS = 2048
_OUTPUTS = 8192


def _billions_a_second(count: int, work: Callable[[], object]) -> float:
    return count / min(timeit.repeat(work, number=1, repeat=_ROUNDS)) / 1e9


def _bandwidth() -> float:
    matrix = torch.rand(_STREAMED_SHAPE)
    vector = torch.rand(matrix.shape[1])
    return _billions_a_second(matrix.nbytes, lambda: matrix @ vector)


def _arithmetic(dtype: torch.dtype) -> float:
    x = torch.randint(-100, 100, (_ROWS, _INPUTS)).to(dtype)
    weights = torch.randint(-100, 100, (_OUTPUTS, _INPUTS)).to(dtype)
    multiply = torch.mm if dtype.is_floating_point else torch._int_mm
    return _billions_a_second(2 * _ROWS * _INPUTS * _OUTPUTS, lambda: multiply(x, weights.T))


def main() -> None:
    print(f"memory: {_bandwidth():.1f} GB/s")
    for dtype in (torch.float32, torch.bfloat16, torch.int8):
        print(f"a product of {_ROWS} rows in {dtype}: {_arithmetic(dtype):.0f} GOP/s")


if __name__ == "__main__":
    main()
