import pytest

from tests.support.gpu import stand_in
from tests.support.hardware import machine
from tests.support.local import Local

SMALL = {"shards.max_batch_size": 6, "shards.max_step_tokens": 300, "model.max_context": 1024}


@pytest.fixture
def stream(monkeypatch):
    return stand_in.install(monkeypatch.setattr)


@pytest.fixture
def start_on_a_gpu(tiny, stream):
    """An A100's plan, with FlashAttention and graphs, on the stand-in."""

    def start(settings=None, **assigned):
        return Local(
            tiny, SMALL | {"model.dtype": "float16"} | (settings or {}), machine("A100", triton=False), **assigned
        )

    return start
