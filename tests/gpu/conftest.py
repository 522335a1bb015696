"""These need real hardware. `python -m tests.gpu` runs them in order, within a time limit, and writes a report.

With REHEARSE_GPU=1 they run on the CPU instead, which tests the tests.
"""

import json
import os

import pytest
import torch

from tests.support import checkpoints
from tests.support.gpu import stand_in

IS_REHEARSAL = bool(os.environ.get("REHEARSE_GPU"))


def _record(name, outcome, seconds=0.0, detail=""):
    """As soon as it is known, since the run may be cut off."""
    if path := os.environ.get("GPU_RESULTS"):
        with open(path, "a") as results:
            print(json.dumps({"name": name, "outcome": outcome, "seconds": seconds, "detail": detail}), file=results)


def pytest_collection_finish(session):
    for item in session.items:
        _record(item.nodeid, "not run")


def pytest_runtest_logstart(nodeid):
    _record(nodeid, "unfinished")


def pytest_runtest_logreport(report):
    if report.skipped:
        _record(report.nodeid, "skipped", detail=report.longrepr[2])
    elif report.failed:
        _record(report.nodeid, "failed", report.duration, f"{report.longreprtext}\n{report.capstdout}")
    elif report.when == "call":
        _record(report.nodeid, "passed", report.duration)


@pytest.fixture(autouse=True, scope="session")
def gpu_count():
    if IS_REHEARSAL:
        return 2
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    return torch.cuda.device_count()


@pytest.fixture
def device(monkeypatch):
    if IS_REHEARSAL:
        stand_in.install(monkeypatch.setattr)
    return torch.device("cpu" if IS_REHEARSAL else "cuda")


@pytest.fixture(scope="session")
def backends(gpu_count):
    """Those that the first GPU can run, best first."""
    if IS_REHEARSAL:
        return ["flash", "sdpa"]
    if torch.cuda.get_device_capability() < (8, 0):
        return ["sdpa"]
    return ["triton", "flash", "sdpa"] if torch.__version__ >= "2.13" else ["triton", "sdpa"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Random, with the heads of a large Llama. Its weights are small enough for 16-bit arithmetic to stay close."""
    folder = tmp_path_factory.mktemp("model")
    checkpoints.make(folder, "llama", hidden_size=256, num_attention_heads=8, head_dim=128, intermediate_size=512)
    return checkpoints.edit_tensors(
        folder, lambda tensors: {name: each / 3 if each.ndim > 1 else each for name, each in tensors.items()}
    )


@pytest.fixture
def launch(launch, model, tmp_path):
    """Starts a server on one GPU."""
    on_gpus = stand_in.on_fake_gpus(launch, tmp_path, count=2) if IS_REHEARSAL else launch
    defaults = {
        "shards.device": "cuda",
        "shards.replicas": 1,
        "shards.cache_tokens": 8192,
        "shards.max_batch_size": 20,
        "supervisor.stall_timeout": 15,
    }

    def start(settings=None, *, fault="", model=model, **options):
        fault = stand_in.WITHOUT_TRITON + fault if IS_REHEARSAL else fault
        return on_gpus(defaults | (settings or {}), model=model, fault=fault, **options)

    return start
