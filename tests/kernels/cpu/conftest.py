from dataclasses import replace

import pytest
import torch

from shard_kernels.cpu.backend import CpuBackend
from tests.kernels.test_backends import EXACT, ISAS


@pytest.fixture(params=[*ISAS[:1], *(pytest.param(name, marks=pytest.mark.long) for name in ISAS[1:])])
def create_backend(request):
    """Gives a function that makes a back end for one instruction set."""
    torch.manual_seed(0)

    def create(*, rounds=False, threads=1, progress_address=0):
        settings = replace(EXACT, cpu_isa=request.param, rounds_activations=rounds, progress_address=progress_address)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: threads)
            return CpuBackend(settings)

    return create
