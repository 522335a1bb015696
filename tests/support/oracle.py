"""transformers in fp32, as the judge of generated tokens."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import torch

from shard.batch import Batch
from shard_kernels.page_table import Span
from tests.support.checkpoints import corpus

LOGPROB_TOLERANCE = 0.02
NEAR_TIE = 0.002
UNROUNDED = {"model.dtype": "float32"}  # for a server on the CPU, whose rounding would depend on the processor


@functools.lru_cache(2)
def model(folder):
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@functools.lru_cache(64)
def logits(folder, tokens, last):
    with torch.inference_mode():
        return model(folder)(torch.tensor([tokens]), logits_to_keep=last).logits[0, -last:]


def assert_greedy(folder, prompt, tokens, logprobs, tolerance=LOGPROB_TOLERANCE, tie=NEAR_TIE):
    """Each token is transformers' likeliest after those before it, up to a near-tie, and has its log-probability."""
    assert_likeliest(logits(folder, (*prompt, *tokens[:-1]), len(tokens)), tokens, logprobs, tolerance, tie)


def assert_likeliest(logits, tokens, logprobs, tolerance=LOGPROB_TOLERANCE, tie=NEAR_TIE):
    expected = logits.log_softmax(-1)
    own = expected[range(len(tokens)), tokens]
    assert (expected.max(-1).values - own).max() <= tie
    assert (own - torch.tensor(logprobs)).abs().max() <= tolerance


def assert_logits(folder, locals_by_rank, length=75, tolerance=2e-4):
    """Of every token of a sequence that is computed in uneven chunks, behind another sequence."""
    (prompt,) = random_prompts([length])
    rows = []
    start = 0
    for size in (30, 1, 17, 1, length - 49):
        spans = [Span(0, 3, [0]), Span(start, size, list(range(9, 2, -1)))]
        batch = Batch.of([4, 5, 6, *prompt[start : start + size]], spans, range(3, 3 + size))
        with ThreadPoolExecutor(len(locals_by_rank)) as pool:
            first, *_ = pool.map(lambda local, batch=batch: local.run(batch), locals_by_rank)
        rows.append(first)
        start += size
    expected = logits(folder, tuple(prompt), length)
    assert (torch.cat(rows) - expected).abs().max() <= tolerance * expected.abs().max()


def assert_served(server, folder, prompts, tokens, *tolerances):
    """The same, for prompts sent to a server all at once."""
    asked = {"max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(lambda prompt: server.client.generate(prompt, **asked), prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.token_ids) == tokens
        assert_greedy(folder, prompt, result.token_ids, result.logprobs, *tolerances)


def random_prompts(lengths, vocab=1000, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, vocab), k=length) for length in lengths]


def text_prompts(folder, lengths):
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ".join(corpus())[:100_000]).ids
    return [tokens[1100 * index :][:length] for index, length in enumerate(lengths)]
