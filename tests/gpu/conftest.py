"""These need real hardware. Each test that serves does so in child processes, which pick their own GPUs."""

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def gpu_count():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    return torch.cuda.device_count()
