"""Whole models on the back ends for GPUs. Their tensors are meta tensors, which have no values for the host to read."""

import json

import pytest
import torch

from shard.architecture.catalog import read_catalog
from shard.architecture.families import read_spec
from shard.architecture.sharding import RankShare
from shard.batch import Batch
from shard.kernels_used import kernels_used
from shard.runner import cuda_device
from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_kernels.packed.scheme import INT4
from shard_kernels.page_table import Span
from tests.shard.runner.test_gpu_path import SMALL, OnlyOnTheDevice, download_zeros
from tests.support.families import tiny
from tests.support.hardware import machine
from tests.support.local import Local

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=["qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma4_e4b"])
def folder(request, tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("family") / request.param, request.param)


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_no_step_waits_for_the_device(folder, backend, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *_, **__: None)
    monkeypatch.setattr(cuda_device, "open_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(self_test, "self_test", lambda *_: None)
    for module in ("sampler", "logprobs"):
        monkeypatch.setattr(f"shard.sampling.{module}.download", download_zeros)
    runner = Local(folder, {**SMALL, "shards.backend": backend}, machine("A100")).runner
    for spans in ([Span(0, 9, [0]), Span(0, 1, [1])], [Span(9, 1, [0]), Span(1, 1, [1])]):
        batch = Batch.of([1] * sum(span.length for span in spans), spans, [0])
        with torch.inference_mode():
            runner.run(batch)  # which uploads the tables that never change
            with OnlyOnTheDevice():
                assert runner.run(batch).is_meta


def test_the_self_test_runs_what_the_family_has(folder):
    spec = read_spec(json.loads((folder / "config.json").read_text()))
    used = kernels_used(read_catalog(spec, sorted(folder.glob("*.safetensors"))).rounded("int4"), RankShare(1, 2))
    has = {
        "sinks": any(each.sinks is not None for each in used.attentions),
        "shared cache": any(each.queries_only for each in used.attentions),
        "value norm": any(each.value_norm for each in used.attentions),
        "latent": any(each.latent_dim for each in used.attentions) and used.head_linear,
        "groups": any(each.top_groups < each.groups for each in used.routers),
        "experts": [each.scheme for each in used.experts] == [INT4],
        "delta net": bool(used.delta_nets),
    }
    expected = {
        "qwen3_5_moe": {"experts", "delta net"},
        "gpt_oss": {"experts", "sinks"},
        "deepseek_v3": {"experts", "groups", "latent"},
        "gemma4_e4b": {"shared cache", "value norm"},
    }
    assert {name for name, is_there in has.items() if is_there} == expected[folder.name]
    self_test.self_test("sdpa", BackendSettings(torch.device("cpu"), torch.bfloat16, torch.bfloat16, 16), used)
