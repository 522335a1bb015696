"""Serves a checkpoint: inside this process, on one rank or several, or through `launcher run`.

Each way is a context manager. It gives a function from prompts to the tokens and log-probabilities of their answers.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from shard.startup import build_engine
from shard_proto.v1.control_pb2 import Assignment
from tests.shrunk.sizes import CONTEXT, FIRST_PLAIN_TOKEN
from tests.support.local import Local
from tests.support.ranks import local_ranks
from tests.support.server import Server

SETTINGS = {
    "model.dtype": "float32",
    "model.max_context": CONTEXT,
    "shards.device": "cpu",
    "shards.threads": 1,
    "shards.cache_tokens": 8 * CONTEXT,
    "shards.max_batch_size": 8,
    "shards.max_step_tokens": 100,  # so that a prompt takes several steps, which end inside pages and windows
}
# Log-probabilities are the model's own. The temperature keeps it from repeating one token, and the bias from drawing
# one that transformers would take for an image.
_SAMPLING = {
    "max_tokens": 12,
    "temperature": 2,
    "seed": 1,
    "logprobs": 0,
    "logit_bias": dict.fromkeys(range(FIRST_PLAIN_TOKEN), -100),
}


@contextmanager
def in_process(folder, settings, checked):
    """`checked` is preflight's result, which is slow to get again where it asks transformers."""
    count = settings.get("shards.tensor_parallel", 1)
    with pytest.MonkeyPatch.context() as monkeypatch, ThreadPoolExecutor(count) as pool:
        monkeypatch.setattr("tests.support.local.preflight", lambda *_: checked)
        if count == 1:
            local = Local(folder, settings)
        else:
            local = _in_step(local_ranks(folder, count, monkeypatch, settings), pool)

        def answer(prompts):
            outputs = local.generate(prompts, **_SAMPLING)
            for output in outputs:
                assert not output.error, output.error
            return [(output.tokens, output.logprobs) for output in outputs]

        yield answer


def _in_step(ranks, pool):
    """Rank 0, with an engine that runs each batch on all ranks."""

    @torch.inference_mode()
    def run_on(rank, *arguments):
        return rank.runner.run(*arguments)

    def run(*arguments):
        logits, *_ = pool.map(lambda rank: run_on(rank, *arguments), ranks)
        return logits

    first = ranks[0]
    first.engine = build_engine(Assignment(plan=first.plan), first.runner, run, is_paced=False)
    return first


@contextmanager
def through_launcher(folder, settings):
    with tempfile.TemporaryDirectory() as logs, Server(folder, Path(logs), settings, quiet=True) as server:
        server.wait_ready()

        def generate(prompt):
            result = server.client.generate(prompt, ignore_eos=True, **_SAMPLING)
            return result.token_ids, result.logprobs

        def answer(prompts):
            with ThreadPoolExecutor(len(prompts)) as pool:
                answers = list(pool.map(generate, prompts))
            incidents = server.incidents()
            assert not incidents, incidents  # the server would hide a crash
            return answers

        yield answer
