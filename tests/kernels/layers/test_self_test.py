"""The self-test runs what a model uses, and sees when that is wrong."""

from dataclasses import replace

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_kernels.paged import PagedMetadata
from shard_kernels.sdpa import SdpaBackend
from tests.support.gpu.small_models import EVERY_FEATURE

EXACT = BackendSettings(torch.device("cpu"), torch.float32, torch.float32, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_right_kernels_pass(dtype):
    self_test.self_test("sdpa", replace(EXACT, dtype=dtype, weight_dtype=dtype), EVERY_FEATURE)


@pytest.mark.parametrize(
    ("operation", "spoil", "message"),
    [
        ("attention", lambda spec: replace(spec, sinks=None), "attention"),
        ("attention", lambda spec: replace(spec, sees_ahead=False), "attention"),
        ("attention", lambda spec: replace(spec, rotary_axes=()), "attention"),
        ("attention", lambda spec: replace(spec, value_norm=None), "attention"),
        ("router", lambda spec: replace(spec, choice_bias=None), "the choice of experts"),
        ("router", lambda spec: replace(spec, top_groups=spec.groups), "the choice of experts"),
        ("experts", lambda spec: replace(spec, activation="silu"), "through experts"),
        ("experts", lambda spec: replace(spec, experts=spec.experts[::-1]), "through experts"),
        ("delta_net", lambda spec: replace(spec, decay_rates=2 * spec.decay_rates), "prefill recurrence"),
        ("head_linear", lambda weights: weights.flip(0), "head by head"),
    ],
)
def test_a_wrong_kernel_fails(monkeypatch, operation, spoil, message):
    bind = getattr(SdpaBackend, operation)
    monkeypatch.setattr(SdpaBackend, operation, lambda backend, spec: bind(backend, spoil(spec)))
    with pytest.raises(self_test.SelfTestError, match=f"{message} wrongly"):
        self_test.self_test("sdpa", EXACT, EVERY_FEATURE)


def test_a_graph_must_follow_the_slots_of_the_states(monkeypatch):
    used = replace(EVERY_FEATURE, attentions=[])
    self_test.self_test("flash", EXACT, used)
    monkeypatch.setattr(PagedMetadata, "refill", lambda *_: None)
    with pytest.raises(self_test.SelfTestError, match="replayed recurrence"):
        self_test.self_test("flash", EXACT, used)
