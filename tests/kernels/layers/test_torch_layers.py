"""Attention's rarer features, experts and recurrent layers where there is neither Triton nor C++."""

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_kernels.selection import Target, select
from tests.support.gpu import attention_features

EXACT = BackendSettings(torch.device("cpu"), torch.float32, torch.float32, 16)


@pytest.fixture
def backend():
    return self_test.create_backend("sdpa", EXACT)


@pytest.mark.parametrize("feature", attention_features.FEATURES)
def test_attention(backend, feature, monkeypatch):
    monkeypatch.setattr("shard_kernels.sdpa._CHUNK_KEYS", 128)
    attention_features.check(backend, feature, long=300)


@pytest.mark.parametrize(
    ("model", "usable", "reason"),
    [
        ({"sinks": True}, "triton", "sinks"),
        ({"sees_ahead": True}, "triton", "see each other"),
        ({"head_dim": 512}, "triton", "at most 256, found 512"),
        ({"head_dim": 576, "latent": True}, "triton", "latent attention"),
        ({"head_dim": 576}, "sdpa", "at most 256, found 576"),
    ],
)
def test_flash_is_refused_for_what_it_cannot_do(model, usable, reason):
    backends, rejected = select(Target("cuda", capability=(9, 0), dtype="bfloat16", torch_version=(2, 13), **model))
    assert backends[0] == usable
    assert reason in rejected["flash"]
