"""The real model against transformers in fp32, on every back end that runs on a CPU."""

import pytest

from shard_kernels.selection import Target, select
from tests.support import oracle
from tests.support.local import Local

BACKENDS, _ = select(Target("cpu", cpu_builds=["baseline"]))
LENGTHS = [1000, 9, *range(20, 34)]


def check(local, folder, prompts, tokens):
    for prompt, output in zip(prompts, local.generate(prompts, max_tokens=tokens), strict=True):
        assert len(output.tokens) == tokens
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_alone_and_among_sixteen(real_model, backend):
    prompts = oracle.text_prompts(real_model, LENGTHS)
    local = Local(real_model, {"shards.backend": backend, "shards.prefix_cache_tokens": 0})
    for prompt in prompts[:2]:
        check(local, real_model, [prompt], 12)
    check(local, real_model, prompts, 12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_a_cache_that_forces_preemption(real_model, backend):
    local = Local(real_model, {"shards.backend": backend, "shards.cache_tokens": 192})
    check(local, real_model, oracle.text_prompts(real_model, [14, 15, 16, 30]), 48)
    assert local.totals["preemptions"] > 0


def test_a_long_prompt_is_preempted_and_computed_again(tiny):
    local = Local(tiny, {"shards.cache_tokens": 1300})
    check(local, tiny, oracle.random_prompts([20, 1000]), 200)
    assert local.totals["preemptions"] > 0
