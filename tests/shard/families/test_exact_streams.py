"""A sampled stream is the same however it was computed, with every kind of layer."""

import pytest

from tests.support import oracle
from tests.support.families import tiny
from tests.support.local import Local

CASES = tiny.cases("gemma4_e4b", "qwen3_5_moe", "deepseek_v3")
ROUNDED = {"model.dtype": "auto"}
SAMPLED = {"temperature": 1.2, "seed": 5, "max_tokens": 50}
PROMPTS = oracle.random_prompts([70, 45, 52, 61])


@pytest.mark.parametrize("name", CASES)
def test_in_a_batch_after_a_preemption_a_prefix_hit_and_a_restart(family, name):
    folder = family(name)
    local = Local(folder, ROUNDED)
    expected = [local.generate([prompt], **SAMPLED)[0] for prompt in PROMPTS]
    assert not local.totals["reused"]

    assert local.generate(PROMPTS, **SAMPLED) == expected
    assert local.totals["reused"] >= sum(len(prompt) - 16 for prompt in PROMPTS)

    cramped = Local(folder, {**ROUNDED, "shards.cache_tokens": 240, "shards.max_step_tokens": 23, "shards.threads": 3})
    assert cramped.generate(PROMPTS, **SAMPLED) == expected
    assert cramped.totals["preemptions"]

    (resumed,) = Local(folder, ROUNDED).generate(PROMPTS[:1], expected[0].tokens[:25], **SAMPLED)
    assert (resumed.tokens, resumed.logprobs) == (expected[0].tokens[25:], expected[0].logprobs[25:])


@pytest.mark.parametrize("name", CASES)
def test_the_next_turn_of_a_chat_reuses_the_last_and_matches_transformers(family, name):
    local = Local(family(name), {"shards.max_step_tokens": 64})
    (first,) = oracle.random_prompts([150])
    (answer,) = local.generate([first], max_tokens=30)
    second = [*first, *answer.tokens, *PROMPTS[1]]
    (output,) = local.generate([second])
    assert local.totals["reused"] == 176
    oracle.assert_greedy(family(name), second, output.tokens, output.logprobs, tolerance=2e-3)
