"""On the C++ path a token's logits do not depend on how it was computed. That makes a resumed stream exact."""

import pytest
import torch

from shard.batch import Batch
from shard_kernels.page_table import Span
from tests.kernels.test_backends import ISAS
from tests.support import checkpoints, oracle
from tests.support.local import Local

ROUNDED = {"model.dtype": "auto"}


def logits_of(local, prompt, chunk, neighbours):
    """Of every token of the prompt, computed in chunks, each behind some other sequences' tokens."""
    rows = []
    pages = list(range(100, 100 + len(prompt) // 16 + 1))
    others = [Span(0, 1 + index % 5, [index]) for index in range(neighbours)]
    filler = [7] * sum(span.length for span in others)
    for start in range(0, len(prompt), chunk):
        own = prompt[start : start + chunk]
        wanted = range(len(filler), len(filler) + len(own))
        rows.append(local.run(Batch.of(filler + own, [*others, Span(start, len(own), pages)], wanted)))
    return torch.cat(rows)


def assert_invariant(folder, settings, prompt, ways):
    settings = ROUNDED | settings
    expected = logits_of(Local(folder, {**settings, "shards.threads": 1}), prompt, len(prompt), 0)
    for threads, chunk, neighbours in ways:
        local = Local(folder, {**settings, "shards.threads": threads})
        assert torch.equal(logits_of(local, prompt, chunk, neighbours), expected), (threads, chunk, neighbours)


@pytest.mark.parametrize("settings", [{}, {"model.dtype": "float32"}])
def test_the_real_model(real_model, settings):
    prompt = oracle.text_prompts(real_model, [70])[0]
    assert_invariant(real_model, settings, prompt, [(2, 1, 0), (2, 23, 15), (3, 64, 2)])


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_rounded_weights(tiny, quantize):
    ways = [(2, 1, 0), (1, 7, 3), (3, 61, 1)]
    assert_invariant(tiny, {"model.quantize": quantize}, oracle.random_prompts([150])[0], ways)


@pytest.mark.parametrize("isa", ISAS)
def test_every_instruction_set_with_uneven_sizes(tmp_path, isa):
    folder = checkpoints.make(tmp_path, "llama", intermediate_size=1101, head_dim=20, attention_bias=True)
    ways = [(threads, chunk, chunk % 4) for threads in (1, 2, 5) for chunk in (1, 2, 3, 7, 16, 61)]
    assert_invariant(folder, {"shards.cpu_isa": isa}, oracle.random_prompts([150])[0], ways)


@pytest.mark.parametrize("limits", [{}, {"top_p": 0.9}, {"top_k": 40, "min_p": 0.01, "top_p": 0.95}])
def test_a_sampled_stream_is_the_same_alone_in_a_batch_and_resumed(tiny, limits):
    prompts = oracle.random_prompts([30, 5, 80, 17])
    values = {
        "temperature": 1.3,
        "seed": 5,
        "max_tokens": 60,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
        **limits,
    }
    (alone,) = Local(tiny, ROUNDED).generate(prompts[:1], **values)
    assert Local(tiny, ROUNDED).generate(prompts[::-1], **values)[-1] == alone
    (resumed,) = Local(tiny, ROUNDED).generate(prompts[:1], alone.tokens[:25], **values)
    assert (resumed.tokens, resumed.logprobs) == (alone.tokens[25:], alone.logprobs[25:])
