"""Several ranks, and the back ends that a server falls back to."""

import signal

import pytest

from tests.gpu.test_serving import TOLERANCES
from tests.support import oracle
from tests.support.streams import GATE, assert_answers, held_stream, release

# The GPU of rank 1 spins for a minute or so before its next step, while its process goes on as usual.
HANG_A_GPU = """
@around("shard.runner.runner:Runner.run")
def run(run, *arguments):
    if rank() == 1 and triggered("hang"):
        sys.modules["torch"].cuda._sleep(10**11)
    return run(*arguments)
"""


@pytest.fixture
def two_ranks(launch, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs 2 GPUs")
    return launch({"shards.tensor_parallel": 2, "supervisor.stall_timeout": 5}, fault=GATE + HANG_A_GPU)


def test_two_ranks_answer_through_a_kill(two_ranks, model):
    stream = held_stream(two_ranks, "a")
    two_ranks.kill_shard(signal.SIGKILL, rank=1)
    release(two_ranks)
    assert stream.result().usage == (1, 60)
    oracle.assert_served(two_ranks, model, oracle.random_prompts([300, 1]), 20, *TOLERANCES)
    assert (two_ranks.incidents("rank"), two_ranks.status()["remedies"]) == ([(1,)], [])


@pytest.mark.parametrize("name", ["sdpa", "flash"])
def test_a_lower_back_end_answers(launch, model, backends, name):
    if name not in backends[1:]:
        pytest.skip(f"{name} is not a fallback here")
    server = launch({"shards.backend": name})
    oracle.assert_served(server, model, oracle.random_prompts([600, 1, 9]), 20, *TOLERANCES)
    assert server.status()["remedies"] == []


def test_the_rank_whose_gpu_hangs_is_named(device, request):
    if device.type != "cuda":
        pytest.skip("only a real GPU can hang")
    server = request.getfixturevalue("two_ranks")
    server.trigger("hang")
    assert_answers(server)
    assert server.incidents("rank", "cause") == [(1, "stalled")]
