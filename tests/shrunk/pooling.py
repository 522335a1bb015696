"""How far the vectors of an embedder or a reranker are from those of transformers, which sees each input alone."""

import random

import pytest
import torch

from shard.architecture.pooling import PoolingSpec
from tests.shrunk.comparison import PROMPT_LENGTHS, OracleFailed
from tests.shrunk.sizes import FIRST_PLAIN_TOKEN
from tests.support.pooling.local import LocalPooler, submit


def error(model, folder, settings, checked):
    """`checked` is preflight's result. A config comes without modules, so the pooling is the default one."""
    rng = random.Random(0)
    prompts = [rng.choices(range(FIRST_PLAIN_TOKEN, 1000), k=length) for length in PROMPT_LENGTHS]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("tests.support.pooling.local.preflight", lambda *_: checked)
        vectors = torch.tensor(LocalPooler(folder, settings).vectors([submit(prompt) for prompt in prompts]))
    spec = PoolingSpec.from_json(checked.plan.model.pooling.head_json)
    try:
        expected = torch.stack([_vector(model, spec, prompt) for prompt in prompts])
    except Exception as exception:
        raise OracleFailed(f"transformers cannot run the shrunk model: {exception}") from exception
    return float((vectors - expected).abs().max() / expected.abs().max().clamp(min=1))


@torch.inference_mode()
def _vector(model, spec, prompt):
    tokens = torch.tensor([prompt])
    if spec.task == "rerank":
        return model(input_ids=tokens).logits[0]
    hidden = model.base_model(input_ids=tokens).last_hidden_state[0]
    return hidden[-1] if spec.reads_only_the_last_token else hidden.mean(dim=0)
