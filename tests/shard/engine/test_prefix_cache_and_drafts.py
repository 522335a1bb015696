"""Prefix reuse and speculation save work and change nothing."""

import pytest
from tokenizers import Tokenizer

from shard.engine.ngram_draft import NgramDrafter
from tests.support import oracle
from tests.support.local import Local

PLAIN = {"shards.speculate": 0, "shards.prefix_cache_tokens": 0}
COPY = "Items: apple, brick, cloud, delta, ember, flint, grape, honey.\n" * 2 + "Items:"


def test_a_second_turn_reuses_the_first_and_gets_the_same_bits(tiny):
    local = Local(tiny)
    first, more = oracle.random_prompts([1000, 20])
    second = first + local.generate([first])[0].tokens + more
    assert local.generate([second]) == Local(tiny, PLAIN).generate([second])
    assert local.totals["reused"] == 1008
    different = [first[0] + 1, *first[1:]]
    assert local.generate([different]) == Local(tiny, PLAIN).generate([different])
    assert local.totals["reused"] == 1008


def test_the_prefix_cache_keeps_no_more_than_it_may(tiny):
    local = Local(tiny, {"shards.prefix_cache_tokens": 160})
    prompts = oracle.random_prompts([100, 100, 100])
    for prompt in (*prompts, prompts[2], prompts[0]):
        local.generate([prompt], max_tokens=1)
    assert local.totals["reused"] == 96


@pytest.mark.parametrize("values", [{}, {"temperature": 0.5, "seed": 2, "top_p": 0.9, "frequency_penalty": 0.05}])
def test_speculation_leaves_tokens_and_logprobs_as_they_were_in_fewer_steps(smol, values):
    prompts = [Tokenizer.from_file(str(smol / "tokenizer.json")).encode(COPY).ids]
    plain = Local(smol, PLAIN)
    drafting = Local(smol)
    assert drafting.generate(prompts, max_tokens=24, **values) == plain.generate(prompts, max_tokens=24, **values)
    assert drafting.totals["steps"] < plain.totals["steps"]


@pytest.mark.parametrize(
    "asked",
    [
        {"logit_bias": {7: 50}, "max_tokens": 23},
        {"logit_bias": {7: 50, 9: 99}, "max_tokens": 99, "min_tokens": 30, "stop_token_ids": [9]},
    ],
    ids=["max tokens", "stop token"],
)
def test_a_draft_never_runs_past_the_end(tiny, asked):
    local = Local(tiny)
    assert local.generate([[7] * 20], **asked) == Local(tiny, PLAIN).generate([[7] * 20], **asked)
    assert local.totals["drafted"] > 15


def test_a_draft_is_what_followed_before():
    assert NgramDrafter().draft([*range(50), *range(20)], 3, 0.3) == [20, 21, 22]
    assert NgramDrafter().draft([1 << 8, 0, 5, 1], 3, 0.0) == [], "bytes that match across two tokens are no match"


def test_the_drafter_turns_itself_down_where_its_guesses_fail():
    drafter = NgramDrafter()
    tokens = []
    drafts = []
    for index in range(40):  # a phrase recurs, but what follows it never does
        for token in (1, 2, 3, 4):
            tokens.append(token)
            draft = drafter.draft(tokens, 11, 0.27)
        tokens.append(100 + index)
        drafts.append(draft)
    assert drafts[1]
    assert not any(drafts[10:])
