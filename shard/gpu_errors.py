"""Tells a GPU's own errors from others, and names them for the supervisor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shard_proto.causes import Cause
from shard_proto.child import Fault

# torch, cuBLAS, Triton and NCCL all raise a plain RuntimeError, so only its text tells what happened.
_GPU_ERROR_MARKS = ("CUDA error", "CUBLAS_STATUS", "Triton Error [CUDA]", "ncclUnhandledCudaError")
_OUT_OF_MEMORY_MARKS = ("out of memory", "ALLOC_FAILED")


def gpu_cause(error: BaseException) -> Cause | None:
    """None if the error does not come from this rank's GPU."""
    if isinstance(error, torch.OutOfMemoryError):
        return Cause.GPU_OOM
    text = str(error)
    if not any(mark in text for mark in _GPU_ERROR_MARKS):
        return None
    return Cause.GPU_OOM if any(mark in text for mark in _OUT_OF_MEMORY_MARKS) else Cause.GPU_FAULT


def summary_of(error: BaseException) -> str:
    return str(error).partition("\n")[0]


@contextmanager
def naming_gpu_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if cause := gpu_cause(error):
            raise Fault(cause, summary_of(error)) from error
        raise
