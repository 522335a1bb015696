"""Lets the code for a GPU run on the CPU: its warm-up, its graphs, its events and FlashAttention, but not Triton."""

import functools
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.attention import varlen

from shard import startup
from shard.runner import cuda_device, cuda_warmup
from tests.support.gpu.driver import CUDA_BUILD, Driver
from tests.support.hardware import GIB
from tests.support.kernels import varlen_as_documented

# A fault for a server. Its shards use the stand-in.
AS_IF_ON_GPUS = f"""{CUDA_BUILD}
@around("shard.main:_wait_as_spare")
def stand_in(wait, supervisor):
    sys.path.append({str(Path(__file__).parents[3])!r})
    from tests.support.gpu.stand_in import install
    install(setattr)
    return wait(supervisor)
"""
WITHOUT_TRITON = """
around("launcher.preflight.plan.builder:_triton_problem")(lambda *_: "needs a GPU")
"""
FREE_BYTES = GIB


class Stream:
    """A GPU's queue. It keeps up with the host, unless it `lags`: then only `finish_one` moves it."""

    def __init__(self):
        self.lags = False
        self.recorded = 0
        self.finished = 0

    def record_event(self):
        self.recorded += 1
        if not self.lags:
            self.finished = self.recorded
        number = self.recorded
        return SimpleNamespace(query=lambda: self.finished >= number)

    def finish_one(self):
        self.finished = min(self.recorded, self.finished + 1)


def record(work):
    """A replay sees only what was written into the recorded tensors. So does a closure that is called again."""
    return work


def install(replace):
    """`replace` is `setattr`, or pytest's. Returns the stream."""
    stream = Stream()
    readings = {
        "current_stream": stream,
        "empty_cache": None,
        "reset_peak_memory_stats": None,
        "max_memory_reserved": 3 << 20,
        "memory_reserved": 2 << 20,
        "mem_get_info": (FREE_BYTES, FREE_BYTES),
        "get_device_properties": SimpleNamespace(is_integrated=False),
    }
    for name, value in readings.items():
        replace(torch.cuda, name, lambda value=value: value)
    replace(varlen, "varlen_attn", varlen_as_documented)
    replace(cuda_device, "open_device", lambda *_: torch.device("cpu"))
    replace(cuda_warmup, "cuda_recorder", lambda: record)
    replace(startup, "_runner_on_the_cpu", startup._runner_on_a_gpu)
    return stream


def on_fake_gpus(launch, folder, count):
    """Like `launch`, on a host with so many A100s."""
    driver = Driver(folder)
    driver.install(*[{"total": 4 * GIB, "free": 4 * GIB}] * count, name="A100")

    @functools.wraps(launch)
    def launch_on_gpus(settings=None, *, fault="", **options):
        settings = {"shards.device": "cuda", "shards.replicas": 1, **(settings or {})}
        return launch(settings, fault=AS_IF_ON_GPUS + fault, env=driver.env, **options)

    return launch_on_gpus
