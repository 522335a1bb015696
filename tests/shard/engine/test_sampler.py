import math
from collections import Counter

import pytest
import torch
from transformers.generation import logits_process as theirs

from shard.engine.sampler import Draw, sample
from tests.support.local import sampling


def choose(logits, tokens=(0,), prompt_length=1, **values):
    return sample(torch.tensor([logits]), [Draw(sampling(**values), list(tokens), prompt_length)])[0]


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_k": 30, "top_p": 0.7, "min_p": 0.05},
        {"top_p": 0.999},
        {"top_p": 0.0},
    ],
)
def test_the_distribution_is_that_of_transformers(values):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 2
    expected = theirs.TopKLogitsWarper(values.get("top_k", 300))(None, logits / 0.8)
    expected = theirs.TopPLogitsWarper(values.get("top_p", 1.0))(None, expected)
    expected = theirs.MinPLogitsWarper(values.get("min_p", 0.0))(None, expected).softmax(-1)[0].tolist()
    count = 4000
    draws = [
        Draw(sampling(temperature=0.8, seed=index // 50, **values), [0] * (1 + index % 50), 1) for index in range(count)
    ]
    seen = Counter(choice.token for choice in sample(logits.repeat(count, 1), draws))
    for token, chance in enumerate(expected):
        assert abs(seen[token] - count * chance) <= 4 * math.sqrt(count * chance) + 2 * (chance > 0)


def test_penalties_count_what_they_should():
    logits = [3.0, 2.0, 1.9, -1.0]
    assert choose(logits, [0], repetition_penalty=2).token == 1  # the prompt counts
    assert choose(logits, [0], presence_penalty=2).token == 0  # here it does not
    assert choose(logits, [3, 0], presence_penalty=2).token == 1
    assert choose(logits, [3, 0], frequency_penalty=0.6).token == 0
    assert choose(logits, [3, 0, 0], frequency_penalty=0.6).token == 1
    assert choose([-1.0, -1.5], [0], repetition_penalty=2).token == 1
    assert choose(logits, logit_bias={3: 5}).token == 3


def test_min_tokens_holds_back_the_stop_tokens():
    assert choose([1.0, 5.0], [0, 0], min_tokens=2, stop_token_ids=[1]).token == 0
    assert choose([1.0, 5.0], [0, 0, 0], min_tokens=2, stop_token_ids=[1]).token == 1


def test_logprobs_are_the_models_own():
    choice = choose([math.log(0.2), math.log(0.5), math.log(0.3)], logprobs=2, logit_bias={0: 9})
    assert (choice.token, list(choice.logprobs.top_token_ids)) == (0, [1, 2])
    assert [math.exp(x) for x in (choice.logprobs.logprob, *choice.logprobs.top_logprobs)] == pytest.approx(
        [0.2, 0.5, 0.3]
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("values", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5, "top_k": 2}])
def test_non_finite_logits_fail_only_their_own_row(bad, values):
    logits = torch.tensor([[0.0, bad, 1.0], [0.0, 90.0, 1.0]])
    assert [each.token for each in sample(logits, [Draw(sampling(**values), [0], 1)] * 2)] == [None, 1]
