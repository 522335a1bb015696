"""The sampler and the scoring of prompts, on logits that are given."""

import math
import random
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.generation import logits_process as theirs

from shard.sampling.counts import TokenCounts
from shard.sampling.logprobs import score_prompt
from shard.sampling.sampler import Sampler
from shard.sampling.state import SamplingRow, SamplingState
from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_kernels.sampling.request import NO_TOKEN
from tests.support.local import sampling

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "sdpa"])
def sampler(request):
    return Sampler(self_test.create_backend(request.param, BackendSettings(CPU, torch.float32, torch.float32, 16)), 64)


def row_of(tokens=(0,), position=None, seat=0, **values):
    """For a sequence whose prompt is the first of `tokens`."""
    state = SamplingState(sampling(**{"logprobs": None, **values}), list(tokens), prompt_length=1)
    return SamplingRow(state, len(tokens) - 1 if position is None else position, seat)


def tokens_of(sampler, logits, rows):
    return sampler.sample(logits.clone(), rows).read()[0]


@pytest.fixture
def choose(sampler):
    def choose(logits, tokens=(0,), **values):
        return tokens_of(sampler, torch.tensor([logits]), [row_of(tokens, **values)])[0]

    return choose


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
def test_the_distribution_is_that_of_transformers(sampler, values):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 2
    expected = theirs.TopKLogitsWarper(values.get("top_k", 300))(None, logits / 0.8)
    expected = theirs.TopPLogitsWarper(values.get("top_p", 1.0))(None, expected)
    expected = theirs.MinPLogitsWarper(values.get("min_p", 0.0))(None, expected).softmax(-1)[0].tolist()
    rows = [
        row_of(position=position, temperature=0.8, seed=seed, **values) for seed in range(80) for position in range(50)
    ]
    seen = Counter(tokens_of(sampler, logits.repeat(len(rows), 1), rows))
    for token, chance in enumerate(expected):
        mean = len(rows) * chance
        tolerance = 4 * math.sqrt(mean) + 2 if chance else 0
        assert abs(seen[token] - mean) <= tolerance


def test_penalties_count_what_they_should(choose):
    logits = [3.0, 2.0, 1.9, -1.0]
    assert choose(logits, [0], repetition_penalty=2) == 1  # the prompt counts
    assert choose(logits, [0], presence_penalty=2) == 0  # here it does not
    assert choose(logits, [3, 0], presence_penalty=2) == 1
    assert choose(logits, [3, 0], frequency_penalty=0.6) == 0
    assert choose(logits, [3, 0, 0], frequency_penalty=0.6) == 1
    assert choose([-1.0, -1.5, -9, -9], [0], repetition_penalty=2) == 1
    assert choose(logits, logit_bias={3: 5}) == 3


def test_penalties_are_those_of_transformers_in_a_batch_that_changes_from_step_to_step(sampler):
    rng = random.Random(0)
    rows = {}
    penalties = {}
    for _ in range(60):
        seat = rng.randrange(4)
        if seat not in rows or rng.random() < 0.1:
            penalties[seat] = rng.choice([0.5, 1.0, 3.0])
            rows[seat] = row_of(rng.choices(range(12), k=5), seat=seat, repetition_penalty=penalties[seat])
        batch = rng.sample(list(rows.values()), rng.randint(1, len(rows)))
        logits = torch.randn(len(batch), 40)
        for row, own_logits, token in zip(batch, logits, tokens_of(sampler, logits, batch), strict=True):
            penalize = theirs.RepetitionPenaltyLogitsProcessor(penalties[row.seat])
            assert token == penalize(torch.tensor([row.state.tokens]), own_logits[None]).argmax()
            row.state.tokens.append(token)


def test_counts_that_grow_by_tokens_or_a_draft_equal_those_made_at_once():
    counts = TokenCounts(seats=2, draft_rows=2, vocab_size=8, device=CPU)
    state = SamplingState(sampling(), [1, 2, 2, 99, 2], prompt_length=4)
    counts.update([SamplingRow(state, seat=1)])
    state.tokens.extend([5, 2, 5])
    rows = [SamplingRow(state, seat=1, draft=draft) for draft in ([], [1], [1, 7, 7, 99])]
    assert counts.table[counts.update(rows)].tolist() == [
        [0, 1, 5, 0, 0, 4, 0, 0],
        [0, 3, 5, 0, 0, 4, 0, 0],
        [0, 3, 5, 0, 0, 4, 0, 4],
    ]
    assert counts.table[counts.update([SamplingRow(state, seat=0)])].tolist() == [[0, 1, 5, 0, 0, 4, 0, 0]]


def test_a_count_stops_before_it_overflows_and_is_then_the_same_after_a_resume():
    counts = TokenCounts(seats=2, draft_rows=0, vocab_size=2, device=CPU)
    state = SamplingState(sampling(), [1], prompt_length=1)
    for _ in range(40):
        counts.update([SamplingRow(state, seat=0)])
        state.tokens.extend([1] * 1000)
    counts.update([SamplingRow(state, seat=0), SamplingRow(state, seat=1)])
    assert counts.table.tolist() == [[0, 1 << 14]] * 2


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.append(operation.__name__)
        return operation(*arguments, **(options or {}))


def test_nothing_is_sorted_and_no_work_is_queued_for_each_row_or_for_the_context(sampler):
    def operations(row_count, context):
        values = {
            "temperature": 1,
            "top_k": 900,
            "top_p": 0.9,
            "min_p": 0.01,
            "frequency_penalty": 1,
            "logit_bias": {3: 1},
        }
        rows = [row_of(range(context), seat=seat, **values) for seat in range(row_count)]
        logits = torch.randn(row_count, 1000)
        for row, token in zip(rows, tokens_of(sampler, logits, rows), strict=True):
            row.state.tokens.append(token)
        with Operations() as mode:
            sampler.sample(logits, rows)
        return mode.names

    names = operations(2, context=3)
    assert names == operations(32, context=900)
    assert not [name for name in names if name.startswith(("sort", "argsort", "topk"))]


def test_rounding_the_logits_to_bfloat16_seldom_changes_a_draw(sampler):
    """A walk along the running sum of these probabilities would change nearly half of them."""
    logits = 2 * torch.randn(600, 8000, generator=torch.Generator().manual_seed(0)) + 10
    rounded = logits.bfloat16().float()
    rows = [row_of(position=position, temperature=1) for position in range(len(logits))]
    pairs = zip(tokens_of(sampler, logits, rows), tokens_of(sampler, rounded, rows), strict=True)
    assert sum(exact != other for exact, other in pairs) <= 0.03 * len(rows)


def test_neighbouring_seeds_and_positions_draw_independently(sampler):
    """The choices of one call have consecutive seeds. With 16 equal tokens, each pair of draws is equally likely."""
    side = 64
    rows = [row_of(position=position, seed=seed, temperature=1) for seed in range(side) for position in range(side)]
    drawn = torch.tensor(tokens_of(sampler, torch.zeros(len(rows), 16), rows)).view(side, side)
    neighbours = [(drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1]), (drawn[1:, :-1], drawn[:-1, 1:])]
    for one, other in neighbours:
        seen = torch.bincount((16 * one + other).flatten(), minlength=256).float()
        chi_squared = ((seen - seen.mean()) ** 2 / seen.mean()).sum()
        assert abs(chi_squared - 255) < 4 * math.sqrt(2 * 255)


def test_min_tokens_holds_back_the_stop_tokens(choose):
    assert choose([1.0, 5.0], [0, 0], min_tokens=2, stop_token_ids=[1]) == 0
    assert choose([1.0, 5.0], [0, 0, 0], min_tokens=2, stop_token_ids=[1]) == 1


def test_logprobs_are_the_models_own(sampler):
    logits = torch.tensor([[0.2, 0.5, 0.3]]).log()
    tokens, logprobs = sampler.sample(logits, [row_of(logprobs=2, logit_bias={0: 9})]).read()
    assert (tokens, list(logprobs[0].top_token_ids)) == ([0], [1, 2])
    assert [math.exp(x) for x in (logprobs[0].logprob, *logprobs[0].top_logprobs)] == pytest.approx([0.2, 0.5, 0.3])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("values", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5, "top_k": 2}])
def test_non_finite_logits_fail_only_their_own_row(sampler, bad, values):
    logits = torch.tensor([[0.0, bad, 1.0], [0.0, 90.0, 1.0]])
    assert tokens_of(sampler, logits, [row_of(logprobs=1, **values)] * 2) == [NO_TOKEN, 1]


def test_each_row_gets_only_the_logprobs_that_it_asked_for(sampler):
    rows = [row_of(logprobs=count) for count in (1, None, 9, 0)]
    _, logprobs = sampler.sample(torch.tensor([[1.0, 3.0, 2.0]] * 4), rows).read()
    assert {row: list(each.top_token_ids) for row, each in logprobs.items()} == {0: [1], 2: [1, 2, 0], 3: []}
    assert list(logprobs[2].top_logprobs) == pytest.approx([-0.4076, -1.4076, -2.4076], abs=1e-4)


def test_a_prompt_is_scored_on_its_own_tokens():
    probabilities = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.3, 0.1]])
    queued = score_prompt(probabilities.log(), tokens=[0, 2], alternatives=1)
    scores = queued.read()
    assert [math.exp(score.logprob) for score in scores] == pytest.approx([0.2, 0.1])
    assert [list(score.top_token_ids) for score in scores] == [[1], [0]]
