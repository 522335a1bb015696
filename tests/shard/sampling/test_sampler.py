"""The sampler and the scoring of prompts, on logits that are given."""

import math
from collections import Counter

import pytest
import torch
from transformers.generation import logits_process as theirs

from shard.sampling.counts import TokenCounts
from shard.sampling.logprobs import score_prompt
from shard.sampling.row import SamplingRow
from shard.sampling.sampler import sample
from shard.sampling.transfer import HostTransfer
from tests.support.local import sampling


def sample_and_read(logits, rows):
    tokens = sample(logits, rows)
    return tokens.read(HostTransfer(tokens.tensors).wait())


def choose(logits, tokens=(0,), **values):
    """The next token of a sequence whose prompt is the first of `tokens`."""
    row = SamplingRow(sampling(**values), len(tokens) - 1, TokenCounts(tokens[:1], tokens[1:]))
    return sample_and_read(torch.tensor([logits]), [row])[0]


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
    rows = [
        SamplingRow(sampling(temperature=0.8, seed=seed, **values), position)
        for seed in range(80)
        for position in range(50)
    ]
    seen = Counter(token.id for token in sample_and_read(logits.repeat(len(rows), 1), rows))
    for token, chance in enumerate(expected):
        mean = len(rows) * chance
        tolerance = 4 * math.sqrt(mean) + 2 if chance else 0
        assert abs(seen[token] - mean) <= tolerance


def test_penalties_count_what_they_should():
    logits = [3.0, 2.0, 1.9, -1.0]
    assert choose(logits, [0], repetition_penalty=2).id == 1  # the prompt counts
    assert choose(logits, [0], presence_penalty=2).id == 0  # here it does not
    assert choose(logits, [3, 0], presence_penalty=2).id == 1
    assert choose(logits, [3, 0], frequency_penalty=0.6).id == 0
    assert choose(logits, [3, 0, 0], frequency_penalty=0.6).id == 1
    assert choose([-1.0, -1.5], [0], repetition_penalty=2).id == 1
    assert choose(logits, logit_bias={3: 5}).id == 3


def test_counts_that_grow_by_a_token_or_a_draft_equal_those_made_at_once():
    def as_dict(tokens, counts):
        return dict(zip(tokens.tolist(), counts.tolist(), strict=True))

    counts = TokenCounts(prompt=[1, 2, 2], generated=[2])
    for token in (5, 2, 5):
        counts.add(token)
    assert as_dict(*counts.with_draft([1, 7, 7])) == {1: 1, 2: 2, 5: 2, 7: 2}
    assert as_dict(*counts.with_draft([])) == {1: 0, 2: 2, 5: 2}


def test_min_tokens_holds_back_the_stop_tokens():
    assert choose([1.0, 5.0], [0, 0], min_tokens=2, stop_token_ids=[1]).id == 0
    assert choose([1.0, 5.0], [0, 0, 0], min_tokens=2, stop_token_ids=[1]).id == 1


def test_logprobs_are_the_models_own():
    choice = choose([math.log(0.2), math.log(0.5), math.log(0.3)], logprobs=2, logit_bias={0: 9})
    assert (choice.id, list(choice.logprobs.top_token_ids)) == (0, [1, 2])
    assert [math.exp(x) for x in (choice.logprobs.logprob, *choice.logprobs.top_logprobs)] == pytest.approx(
        [0.2, 0.5, 0.3]
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("values", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5, "top_k": 2}])
def test_non_finite_logits_fail_only_their_own_row(bad, values):
    logits = torch.tensor([[0.0, bad, 1.0], [0.0, 90.0, 1.0]])
    rows = [SamplingRow(sampling(**values), position=0)] * 2
    assert [token.id for token in sample_and_read(logits, rows)] == [None, 1]


def test_each_row_gets_only_the_logprobs_that_it_asked_for():
    rows = [SamplingRow(sampling(logprobs=count), position=0) for count in (1, None, 9, 0)]
    one, none, all_three, zero = sample_and_read(torch.tensor([[1.0, 3.0, 2.0]] * 4), rows)
    assert none.logprobs is None
    assert [list(each.logprobs.top_token_ids) for each in (one, all_three, zero)] == [[1], [1, 2, 0], []]
    assert list(all_three.logprobs.top_logprobs) == pytest.approx([-0.4076, -1.4076, -2.4076], abs=1e-4)


def test_a_prompt_is_scored_on_its_own_tokens():
    probabilities = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.3, 0.1]])
    queued = score_prompt(probabilities.log(), tokens=[0, 2], alternatives=1)
    scores = queued.read(HostTransfer([queued.table]).wait())
    assert [math.exp(score.logprob) for score in scores] == pytest.approx([0.2, 0.1])
    assert [list(score.top_token_ids) for score in scores] == [[1], [0]]
