"""Opens a rank's GPU, and names its errors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shard_proto.causes import Cause
from shard_proto.child import Fault

# torch, cuBLAS and Triton all raise a plain RuntimeError, so only its text tells what happened.
_GPU_ERROR_MARKS = ("CUDA error", "CUBLAS_STATUS", "Triton Error [CUDA]")
_OUT_OF_MEMORY_MARKS = ("out of memory", "ALLOC_FAILED")


def open_device(uuids: Sequence[str], rank: int) -> torch.device:
    # Cards are named by UUID, since CUDA and NVML number them differently. All of the replica's are visible, since
    # NCCL checks peer access only to visible cards.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    return device


@contextmanager
def naming_gpu_errors() -> Iterator[None]:
    """Turns a GPU's errors into faults whose cause the supervisor knows."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError):
            raise Fault(Cause.GPU_OOM, text) from error
        if not any(mark in text for mark in _GPU_ERROR_MARKS):
            raise
        if any(mark in text for mark in _OUT_OF_MEMORY_MARKS):
            raise Fault(Cause.GPU_OOM, text) from error
        raise Fault(Cause.GPU_FAULT, text) from error
