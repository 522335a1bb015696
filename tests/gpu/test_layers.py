"""Experts, recurrent layers and what attention can do beyond a Llama's: as kernels, and in a server."""

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_kernels.selection import BACKENDS
from tests.gpu.test_serving import TOLERANCES
from tests.support import checkpoints, oracle
from tests.support.families import tiny
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu import attention_features, mixtures, recurrence

# Every expert is chosen, since in 16 bits a near-tie in the router would go either way.
SERVED = {"qwen3_5_moe": {"num_experts_per_tok": 6}, "gpt_oss": {"num_experts_per_tok": 6}}


@pytest.fixture(params=["triton", "sdpa"])
def backend(request, backends, device):
    name = request.param
    if name not in backends:
        pytest.skip(f"this GPU cannot run {name}")
    dtype = torch.bfloat16 if name == "triton" else torch.float16
    settings = BackendSettings(device, dtype, dtype, BACKENDS[name].page_size, triton=name == "triton")
    return self_test.create_backend(name, settings)


def test_routers(backend):
    for name in mixtures.ROUTERS:
        mixtures.check_router(backend, name)


def test_experts(backend):
    mixtures.check_floats(backend)
    mixtures.check_scheme(backend, SCHEMES["nvfp4"])
    mixtures.check_mixed_forms(backend, all_rows=[7])


def test_delta_net(backend):
    recurrence.check(backend, "like Qwen3.5")
    recurrence.check(backend, "uneven", decay_factor=1e5)


@pytest.mark.parametrize("family", SERVED)
def test_answers_with_graphs(launch, backends, tmp_path_factory, family):
    folder = tiny.make(tmp_path_factory.mktemp(family), family, **SERVED[family])
    checkpoints.edit_tensors(
        folder, lambda tensors: {name: each / 3 if each.ndim > 1 else each for name, each in tensors.items()}
    )
    server = launch(model=folder)
    oracle.assert_served(server, folder, oracle.random_prompts([300, 1, 9, 40, 2]), 16, *TOLERANCES)
    expected = "sdpa" if family == "gpt_oss" and backends[0] == "flash" else backends[0]  # flash has no sinks
    assert (server.shard()["attention"], server.status()["remedies"]) == (expected, [])
    assert server.events("GPU cache sized")[0]["cuda_graphs"] == (expected != "sdpa")


@pytest.mark.parametrize("feature", attention_features.FEATURES)
def test_attention(backend, feature):
    attention_features.check(backend, feature, long=300)
