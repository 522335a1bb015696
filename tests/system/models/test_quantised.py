"""Quantised checkpoints in real servers."""

import psutil
import pytest

from benchmarks import random_model
from tests.support import checkpoints, hardware, oracle
from tests.support.formats import quantised
from tests.support.formats.quantised import WRITERS
from tests.support.streams import GATE, assert_same_through_a_kill


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("floats"), "llama", **quantised.SHAPE)


@pytest.mark.parametrize(
    "name", [name if name == "awq" else pytest.param(name, marks=pytest.mark.long) for name in WRITERS]
)
def test_a_sampled_stream_is_the_same_through_a_kill(launch, floats, tmp_path, name):
    folder, _ = quantised.write(floats, tmp_path, WRITERS[name])
    assert_same_through_a_kill(launch(model=folder, fault=GATE, forked=True))


@pytest.mark.long
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_so_is_one_of_rounded_weights(launch, quantize):
    assert_same_through_a_kill(launch({"model.quantize": quantize}, fault=GATE, forked=True))


@pytest.mark.long
@pytest.mark.parametrize(("name", "ranks"), [("gptq act-order", 3), ("modelopt nvfp4", 2)])
def test_ranks_give_the_twins_scores_before_and_after_a_kill(launch, floats, tmp_path, name, ranks):
    folder, twin = quantised.write(floats, tmp_path, WRITERS[name])
    settings = {"model.dtype": "float32", "shards.tensor_parallel": ranks}
    server = launch(settings, model=folder, fault=GATE, forked=True)
    oracle.assert_served(server, twin, oracle.random_prompts([5, 40]), 8)
    assert_same_through_a_kill(server, rank=ranks - 1)
    oracle.assert_served(server, twin, oracle.random_prompts([5, 40], seed=1), 8)


@pytest.mark.long
def test_rounding_leaves_no_memory_behind_but_the_packed_weights(launch, tmp_path):
    folder = tmp_path / "wide"
    random_model.write(hardware.LLAMA_1B | {"num_hidden_layers": 2, "vocab_size": 64_000}, folder)

    def private_bytes(quantize):
        server = launch({"model.quantize": quantize}, model=folder, unforked=["shard"])
        memory = psutil.Process(server.shard()["pid"]).memory_info()
        return memory.rss - memory.shared

    assert private_bytes("int4") < 1.15 * private_bytes("none")
