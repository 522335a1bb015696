"""Architectures without a native family, through transformers."""

import contextlib
import io
import json

import pytest

from launcher.preflight.ask_python import ChildInterpreter
from shard.via_transformers import describe
from shard_proto.child import Fault
from tests.support import checkpoints, oracle
from tests.support.local import Local, preflight

EXPERTS = {"num_experts_per_tok": 2}
MODELS = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 11, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 40, "head_dim": 16, **EXPERTS},
    "gpt_neox": {"num_key_value_heads": 6},
    "olmo2": {},
    "apertus": {},  # it has scalar buffers
    # It rounds the root of its width to the stored type, so only a square width can match float32.
    "gemma3_text": {
        "hidden_size": 144,
        "head_dim": 16,
        "sliding_window": 11,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


@pytest.fixture(autouse=True)
def without_another_import_of_transformers(monkeypatch):
    """Answers in this process. tests/system/models/test_checkpoints.py asks a real child."""

    def ask(self, doing, *arguments, question):
        monkeypatch.setattr("sys.stdin", io.StringIO(question))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            describe.main()
        return output.getvalue().splitlines()[-1]

    monkeypatch.setattr(ChildInterpreter, "ask", ask)


@pytest.mark.parametrize("family", MODELS)
def test_logits_match_on_our_attention(tmp_path, family):
    folder = checkpoints.make(tmp_path, family, **MODELS[family])
    for backend in ("cpu", "sdpa"):
        local = Local(folder, {"shards.backend": backend, "shards.max_step_tokens": 20})
        oracle.assert_logits(folder, [local])
    prompts = oracle.random_prompts([50, 3, 9])
    for prompt, output in zip(prompts, local.generate(prompts), strict=True):
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "t5"}, "not a decoder-only causal language model"),
        ({"model_type": "bert"}, "not a decoder-only causal language model"),
        ({"model_type": "mamba"}, "whose state does not fit a paged cache"),
        ({"model_type": "bloom"}, "does not let its attention be replaced"),
        ({"model_type": "gpt_oss", "num_hidden_layers": 2}, "learned sinks"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "run_me.Config"}}, "no code from a checkpoint is run"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tiny, tmp_path, settings, reason):
    (checkpoints.copy(tiny, tmp_path) / "config.json").write_text(json.dumps(settings))
    checked = preflight(tmp_path)
    assert (checked.exit_code, reason in checked.problems[0], "Native families: llama" in checked.problems[0]) == (
        78,
        True,
        True,
    )


def test_headers_are_checked_for_these_too(tmp_path):
    folder = checkpoints.make(tmp_path, "mixtral", **MODELS["mixtral"])
    assert "must be 1" in preflight(folder, {"shards.tensor_parallel": 2}).problems[0]
    lost = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    checkpoints.edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if name != lost})
    assert list(preflight(folder).problems) == [f"tensor {lost} is missing"]


def test_a_model_that_mixes_tokens_outside_attention_is_caught(tmp_path, monkeypatch):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

    folder = checkpoints.make(tmp_path, "olmo2")
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(Fault, match="with a paged cache its logits are off"):
        Local(folder)
