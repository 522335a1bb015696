"""What the supervisor is told of a GPU's work, and of where it stands when it hangs."""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from shard.gpu_errors import naming_gpu_errors
from shard.parallel.device_counter import DeviceCounter
from shard.parallel.distributed import DistributedGroup
from shard.parallel.group import RankGroup
from shard.runner.cuda_progress import CudaProgressReporter
from shard_proto.child import Fault
from shard_proto.progress import Progress


@pytest.fixture
def clock(monkeypatch, stream):
    stream.lags = True
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=lambda seconds: stream.finish_one())
    monkeypatch.setattr("shard.runner.cuda_progress.time", clock)
    return clock


def test_only_finished_work_is_progress_and_later_work_is_not_waited_for(stream, clock):
    progress = Progress()
    reporter = CudaProgressReporter(progress, RankGroup())
    for _ in range(3):
        reporter.layer_done()
    first_step = reporter.mark()
    for _ in range(3):
        reporter.layer_done()
    assert (reporter.has_finished(first_step), progress.work) == (False, 0)
    reporter.wait_for(first_step)
    assert (stream.finished, progress.work) == (4, 4)
    reporter.wait()
    assert (stream.finished, progress.work) == (8, 8)


@pytest.fixture
def group(monkeypatch):
    """Rank 0 of two on GPUs. Its collectives do nothing, and its count is on the CPU."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(query=lambda: True))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr("shard.parallel.distributed.DeviceCounter", lambda _: DeviceCounter(torch.device("cpu")))
    monkeypatch.setattr(torch.distributed, "all_reduce", Mock(return_value=None))
    for name in ("_connect", "_test_link"):
        monkeypatch.setattr(DistributedGroup, name, Mock())
    return DistributedGroup(0, 2, torch.device("cuda"), "", Progress())


def test_in_a_long_wait_a_rank_tells_how_far_its_gpu_has_come(stream, clock, group):
    progress = Progress()
    reporter = CudaProgressReporter(progress, group)
    for _ in range(5):
        group.all_reduce(torch.zeros(1))
    mark = reporter.mark()
    told = []
    for clock.now in (0.05, 0.2, 0.3):
        reporter.has_finished(mark)
        told.append(progress.collectives_reached)
    assert (told, progress.work) == ([0, 0, 6], 0)
    reporter.wait_for(mark)
    assert progress.collectives_reached == 0


def test_a_rank_with_peers_polls_before_the_drivers_queue_is_full(stream, clock, group):
    reporter = CudaProgressReporter(Progress(), group, has_fused_kernels=False)
    for _ in range(80):
        reporter.layer_done()
    assert stream.recorded - stream.finished == 8


def test_a_replay_counts_as_a_collective_and_not_as_an_all_reduce_of_the_next_step(group):
    before = group._progress.collectives_entered
    group.note_replay()
    assert group._progress.collectives_entered == group._progress.collectives_left == before + 1
    group.all_reduce(torch.zeros(1))
    group.check_all_reduce_count(1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("CUDA error: an illegal memory access was encountered", "gpu_fault"),
        ("NCCL error in: ProcessGroupNCCL.cpp\nncclUnhandledCudaError: Call to CUDA function failed.", "gpu_fault"),
        ("CUDA error: out of memory", "gpu_oom"),
        ("NCCL error: remote process exited or there was a network error", "collective_failed"),
    ],
)
def test_a_ranks_own_error_inside_a_collective_is_not_the_links(group, text, cause):
    torch.distributed.all_reduce.side_effect = RuntimeError(text)
    with pytest.raises(Fault) as raised, naming_gpu_errors():
        group.all_reduce(torch.zeros(1))
    assert raised.value.cause == cause


def test_a_cuda_error_in_the_first_collective_is_the_links(group):
    DistributedGroup._test_link.side_effect = RuntimeError("CUDA error: peer access is not supported")
    with pytest.raises(Fault) as raised, naming_gpu_errors():
        DistributedGroup(0, 2, torch.device("cuda"), "", Progress())
    assert raised.value.cause == "collective_failed"
