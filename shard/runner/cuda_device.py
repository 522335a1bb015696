"""Opens a rank's GPU."""

import os
from collections.abc import Sequence

import torch


def open_device(uuids: Sequence[str], rank: int) -> torch.device:
    # Cards are named by UUID, since CUDA and NVML number them differently. All of the replica's are visible, since
    # NCCL checks peer access only to visible cards.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    # cuDNN's attention builds a plan for each new shape, and a context has a new length in every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device
