"""Opens a rank's GPU, and names its errors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shard_proto.causes import Cause
from shard_proto.child import Fault

_FAULTS = ("CUDA error", "CUBLAS_STATUS", "Triton Error [CUDA]")


def open_device(uuids: Sequence[str], rank: int) -> torch.device:
    # By UUID, since CUDA and NVML number cards differently. NCCL checks peer access only to visible cards.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    torch.cuda.set_device(device := torch.device("cuda", rank))
    return device


@contextmanager
def naming_gpu_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error).partition("\n")[0]
        from_cuda = any(mark in text for mark in _FAULTS)
        if isinstance(error, torch.OutOfMemoryError) or (
            from_cuda and ("out of memory" in text or "ALLOC_FAILED" in text)
        ):
            raise Fault(Cause.GPU_OOM, text) from error
        if from_cuda:
            raise Fault(Cause.GPU_FAULT, text) from error
        raise
