"""Every family against transformers, on one rank and on two, past its window and across chunks."""

import pytest
import torch

from shard.architecture.families import FAMILIES
from tests.support import checkpoints, oracle
from tests.support.families import tiny as tiny_models
from tests.support.local import Local, preflight
from tests.support.ranks import local_ranks

WINDOW = {"sliding_window": 11}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}
LONG = {"original_max_position_embeddings": 128}
NATIVE = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "mistral": {**WINDOW, "head_dim": 24},
    "qwen2": {**QWEN_WINDOW, "tie_word_embeddings": True},
    "qwen3": {**QWEN_WINDOW, "head_dim": 32},
    "gemma2": {
        **WINDOW,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "phi3": {**WINDOW, "partial_rotary_factor": 0.75},
    "starcoder2": WINDOW,
    "gpt2": {"n_inner": 168},
    "gpt_bigcode": {"multi_query": True},
}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG},
    "yarn": {"factor": 32.0, **LONG},
    "longrope": {"short_factor": [1 + index / 3 for index in range(8)], "long_factor": [9.0] * 8, **LONG},
}


def assert_matches(folder, like, monkeypatch):
    for backend in ("cpu", "sdpa"):
        oracle.assert_logits(like, [Local(folder, {"shards.backend": backend})])
    oracle.assert_logits(like, local_ranks(folder, 2, monkeypatch))


def test_no_family_goes_untested():
    elsewhere = [model_type for model_type, _ in (tiny_models.TEXT_MODELS | tiny_models.INNER_MODELS).values()]
    assert set(FAMILIES) == {*NATIVE, *elsewhere, "internlm2", "kclgpt", "codeshell", "kimi_k2"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *NATIVE.items(),
        ("mistral", {**WINDOW, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt_bigcode", {"multi_query": False, "num_key_value_heads": 6}),
    ],
)
def test_native_families(tmp_path, monkeypatch, family, options):
    folder = checkpoints.make(tmp_path, family, **options)
    assert_matches(folder, folder, monkeypatch)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_window_pattern_that_transformers_4_leaves_implicit(tmp_path, family):
    like = checkpoints.make(tmp_path / "new", family, **NATIVE[family])
    checkpoints.edit_json(checkpoints.copy(like, tmp_path / "old") / "config.json", layer_types=...)
    oracle.assert_logits(like, [Local(tmp_path / "old")])


def test_internlm2_is_llama_with_its_heads_grouped(tmp_path, monkeypatch, tiny):
    folder = checkpoints.as_internlm2(tiny, tmp_path)
    checkpoints.edit_json(
        folder / "config.json", model_type="internlm2", bias=False, rope_scaling={"type": "dynamic", "factor": 3.0}
    )
    assert_matches(folder, tiny, monkeypatch)


@pytest.fixture(scope="module")
def codeshell_chat(tmp_path_factory):
    """As published: a .bin file, stray buffers, no chat template."""
    like = checkpoints.make(tmp_path_factory.mktemp("starcoder2"), "starcoder2")
    renames = {
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "model.layers": "transformer.h",
        "self_attn.q_proj": "attn.c_attn",
        "self_attn.o_proj": "attn.c_proj",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
    }
    folder = checkpoints.convert(like, tmp_path_factory.mktemp("codeshell"), renames, lambda *parts: torch.cat(parts))
    tensors = checkpoints.load_file(folder / "model.safetensors")
    extras = {
        "lm_head.weight": tensors["transformer.wte.weight"],
        "transformer.h.0.attn.rotary_emb.inv_freq": torch.ones(8),
    }
    torch.save(tensors | extras, folder / "pytorch_model.bin")
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
    sizes = {
        "n_embd": 96,
        "n_head": 6,
        "n_layer": 2,
        "n_inner": 168,
        "n_positions": 4096,
        "vocab_size": checkpoints.VOCAB,
    }
    kinds = {"group_query_attention": True, "num_query_groups": 2, "position_embedding_type": "rope"}
    checkpoints.edit_json(
        folder / "config.json", model_type="codeshell", activation_function="gelu_pytorch_tanh", **sizes, **kinds
    )
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=...)
    return folder, like


def test_codeshell_is_starcoder2_with_fused_heads(codeshell_chat, monkeypatch):
    assert_matches(*codeshell_chat, monkeypatch)


def test_codeshell_chat_has_its_own_format(codeshell_chat):
    from launcher.config.schema import ServerConfig
    from launcher.router.answers.choice import ChoiceDecoder
    from launcher.router.requests.preparation import Workbench, prepare_call
    from launcher.router.requests.request import Chat, Parameters, Request
    from launcher.router.requests.served_model import ServedModel
    from shard_proto.v1.engine_pb2 import Token

    generation = ServedModel(preflight(codeshell_chat[0]).plan)
    talk = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    assert generation.codec.render(talk) == "## human:a|<end>|## assistant: b|<end>|## human:c|<end>|## assistant:"
    bench = Workbench(generation, ServerConfig(), is_in_helper=False)
    call = prepare_call(lambda *_: Request("", [Chat(talk)], Parameters()), bench, b"")
    decoder = ChoiceDecoder(call, 0, generation.codec)
    *deltas, last = [decoder.push(Token(id=token)) for token in generation.codec.encode("done|<end>|")]
    assert last.finish
    assert not any(delta.finish for delta in deltas)


@pytest.mark.parametrize("kind", ROPES)
def test_rope_as_either_version_of_transformers_writes_it(tmp_path, kind):
    family = "phi3" if kind == "longrope" else "llama"
    rope = {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}
    new = checkpoints.make(tmp_path / "new", family, rope_parameters=rope, **(LONG if kind == "longrope" else {}))
    old = checkpoints.copy(new, tmp_path / "old")
    checkpoints.edit_json(
        old / "config.json", rope_parameters=..., rope_theta=500, rope_scaling={"type": kind, **ROPES[kind]}
    )
    for folder in (new, old):
        oracle.assert_logits(new, [Local(folder)])


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("openai-community/gpt2", marks=pytest.mark.long)]
)
def test_real_gpt2(name):
    folder = checkpoints.download(name)
    prompts = oracle.text_prompts(folder, [300, 7])
    for prompt, output in zip(prompts, Local(folder).generate(prompts), strict=True):
        oracle.assert_greedy(folder, prompt, output.tokens, output.logprobs)


def test_an_overflow_in_float16_fails_the_request_with_a_reason(tmp_path):
    folder = checkpoints.make(tmp_path, "gemma2", head_dim=16)
    checkpoints.edit_tensors(
        folder, lambda all: {name: each * (3e4 if "post_feed" in name else 1) for name, each in all.items()}
    )
    (output,) = Local(folder, {"shards.backend": "sdpa", "model.dtype": "float16"}).generate([[5, 6]])
    assert "non-finite logits; if it runs in float16" in output.error
    assert Local(folder).generate([[5, 6]])[0].finish_reason == "length"
