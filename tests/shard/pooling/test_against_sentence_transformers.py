"""Each kind of embedder and reranker gives what sentence-transformers gives."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy
import pytest
import torch

from shard import startup
from shard.architecture.pooling import MODES, PoolingSpec
from tests.support import checkpoints
from tests.support.pooling import reference, tiny
from tests.support.pooling.local import LocalPooler
from tests.support.pooling.reference import assert_close
from tests.support.ranks import Threads

long = pytest.mark.long
IN_CHUNKS = {"shards.max_step_tokens": 13, "shards.max_batch_size": 3}


def check(folder, expected, settings=None, route=None):
    pooler = LocalPooler(folder, settings)
    plan = pooler.plan
    assert_close(pooler.vectors(expected.submits), expected.vectors)
    assert plan.model.pooling.dimensions == expected.vectors.shape[1]
    assert plan.max_context == expected.max_context
    assert route in (None, PoolingSpec.from_json(plan.model.pooling.head_json).route)
    assert not plan.warnings
    assert not [note for note in plan.notes if "tensors" in note]
    return pooler


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
@pytest.mark.parametrize("modes", [("cls",), ("lasttoken",), MODES], ids=["cls", "last", "all"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_modes(tmp_path, model_type, modes, include_prompt):
    tiny.embedder(tmp_path, model_type, modes, normalize=False, include_prompt=include_prompt)
    expected = reference.embed(tmp_path, prompt="Find the statement: ")
    assert all(bool(each.pooling.skipped) != include_prompt for each in expected.submits)
    assert not check(tmp_path, expected, IN_CHUNKS).plan.model.pooling.normalises


def test_dense_modules_and_a_shorter_limit(tmp_path):
    dense = [
        {"out_features": 40},
        {"out_features": 40, "use_residual": True, "activation_function": "torch.nn.modules.activation.GELU"},
        {"out_features": 24, "use_residual": True, "bias": False, "activation_function": "torch.nn.Identity"},
    ]
    tiny.embedder(tmp_path, modes=("cls", "mean"), dense=dense, max_seq_length=20)
    plan = check(tmp_path, reference.embed(tmp_path)).plan
    assert (plan.model.pooling.task, plan.model.pooling.normalises, plan.max_context) == ("embed", True, 20)
    assert len(plan.model.weights) == 4  # so a change to any of them is noticed


def test_a_model_as_the_library_saves_it_today(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(tiny.bare(tmp_path / "bare")), max_seq_length=30)
    norm = checkpoints.randomized(modules.LayerNorm(96))
    chain = [first, modules.Pooling(48, ("mean", "cls")), modules.Dropout(), norm, modules.Dense(96, 8)]
    SentenceTransformer(modules=[*chain, modules.Normalize()]).save(str(tmp_path / "saved"), create_model_card=False)
    assert check(tmp_path / "saved", reference.embed(tmp_path / "saved")).plan.max_context == 30


@pytest.mark.parametrize(
    ("model_type", "route", "overrides"),
    [
        ("xlm-roberta", "encoder", {}),
        ("roberta", "encoder", {"hidden_act": "gelu_new", "dtype": torch.float16}),
        ("camembert", "encoder", {"hidden_act": "relu"}),
        ("distilbert", "encoder", {"dtype": torch.bfloat16}),
        ("gemma3_text", "decoder", {}),
        pytest.param("mpnet", "transformers", {}, marks=long),
        pytest.param("modernbert", "transformers", {"dtype": torch.bfloat16}, marks=long),
        pytest.param("t5", "transformers", {}, marks=long),
        pytest.param("gemma3_text", "transformers", {"use_bidirectional_attention": True}, marks=long),
    ],
)
def test_embedders(tmp_path, model_type, route, overrides):
    tiny.embedder(tmp_path, model_type, **overrides)
    check(tmp_path, reference.embed(tmp_path), route=route)


@pytest.mark.parametrize(
    ("model_type", "route"),
    [
        ("bert", "encoder"),
        ("xlm-roberta", "encoder"),
        ("distilbert", "encoder"),
        ("qwen3", "decoder"),
        pytest.param("deberta-v2", "transformers", marks=long),
        pytest.param("electra", "transformers", marks=long),
    ],
)
def test_classifiers(tmp_path, model_type, route):
    tiny.classifier(tmp_path, model_type)
    pairs = [*reference.PAIRS, ("a text that ends in padding", "<|endoftext|>")]
    assert check(tmp_path, reference.rerank(tmp_path, pairs), route=route).plan.model.pooling.task == "rerank"


@pytest.mark.parametrize(
    ("model_type", "with_modules"), [("qwen3", True), ("qwen3", False), pytest.param("olmo2", True, marks=long)]
)
def test_causal_rerankers(tmp_path, model_type, with_modules):
    tiny.causal_reranker(tmp_path, model_type, with_modules=with_modules, max_position_embeddings=256)
    settings = {} if with_modules else {"model.task": "rerank"}
    pooler = check(tmp_path, reference.rerank(tmp_path), IN_CHUNKS | settings)
    assert bool(pooler.totals["reused"]) == (model_type == "qwen3")  # the query is read once


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [("bert", "AutoModelForMaskedLM"), pytest.param("albert", "AutoModelForPreTraining", marks=long)],
)
def test_an_encoder_without_modules_gives_its_mean(tmp_path, model_type, auto_class):
    tiny.bare(tmp_path, model_type, auto_class)
    expected = reference.embed(tmp_path)
    checkpoints.edit_tensors(
        tmp_path, lambda tensors: checkpoints.renamed(tensors, {"LayerNorm.weight": "LayerNorm.gamma"})
    )
    pooler = LocalPooler(tmp_path)
    assert_close(pooler.vectors(expected.submits), expected.vectors)
    assert any("no modules.json" in note for note in pooler.plan.notes)


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_decoder_on_two_ranks(tmp_path, monkeypatch, task):
    if task == "embed":
        expected = reference.embed(tiny.embedder(tmp_path, "qwen3", ("mean", "lasttoken")))
    else:
        expected = reference.rerank(tiny.causal_reranker(tmp_path, max_position_embeddings=256))
    shared = Barrier(2, timeout=60), [None, None]
    monkeypatch.setattr(startup, "DistributedGroup", lambda rank, *_: Threads(rank, *shared))
    settings = {"shards.tensor_parallel": 2, **IN_CHUNKS}
    with ThreadPoolExecutor(2) as threads:

        def run(batch, _):
            return list(threads.map(torch.inference_mode()(lambda rank: rank.runner.run(batch)), ranks))[0]  # noqa: RUF015

        ranks = list(threads.map(lambda rank: LocalPooler(tmp_path, settings, run=run, rank=rank), range(2)))
        assert_close(ranks[0].vectors(expected.submits), expected.vectors)


def test_a_quantised_decoder_stays_close(tmp_path):
    expected = reference.embed(tiny.embedder(tmp_path, "qwen3", ("lasttoken",)))
    pooler = LocalPooler(tmp_path, {"model.quantize": "int8"})
    vectors = pooler.vectors(expected.submits)
    assert pooler.plan.replicas[0].quantised
    assert numpy.abs(vectors - expected.vectors).max() > 1e-4
    assert (vectors * expected.vectors).sum(axis=1).min() > 0.995


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
def test_the_other_back_ends(tmp_path, backend):
    check(tiny.classifier(tmp_path), reference.rerank(tmp_path), {"shards.backend": backend})


def test_the_real_minilm():
    folder = checkpoints.download(reference.MINILM)
    expected = reference.embed(folder, [*reference.TEXTS, checkpoints.corpus()[0]])
    assert check(folder, expected).plan.max_context == 256
    rounded = LocalPooler(folder, {"model.dtype": "auto"}).vectors(expected.submits)
    assert (rounded * expected.vectors).sum(axis=1).min() > 0.9999


def test_the_real_ms_marco():
    folder = checkpoints.download(reference.MS_MARCO)
    expected = reference.rerank(folder)
    check(folder, expected)
    assert_close(LocalPooler(folder, {"model.dtype": "auto"}).vectors(expected.submits), expected.vectors, 0.01)
