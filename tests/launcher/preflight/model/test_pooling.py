"""Preflight reads the task from a checkpoint, plans for it, and refuses what it cannot serve with the reason."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from launcher.preflight.model.pooling.task import find_pooling_in_gguf
from tests.support import checkpoints
from tests.support.checkpoints import edit_json
from tests.support.formats import gguf_files
from tests.support.hardware import machine
from tests.support.local import preflight
from tests.support.pooling import tiny as makers
from tests.support.pooling.local import LocalPooler, submit
from tests.support.pooling.reference import TEXTS, assert_close


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return makers.embedder(tmp_path_factory.mktemp("bert"), dense=[{"out_features": 8}], max_seq_length=20)


@pytest.fixture
def folder(made, tmp_path):
    return checkpoints.copy(made, tmp_path)


def problem_of(folder, settings=None):
    return "\n".join(preflight(folder, settings).problems)


def with_module(index, **changes):
    def edit(folder):
        modules = json.loads((folder / "modules.json").read_text())
        modules[index] |= changes
        (folder / "modules.json").write_text(json.dumps(modules))

    return edit


def without_pooling(folder):
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:1]))


def with_keys(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def without(name):
    return lambda folder: (folder / name).unlink()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (with_module(1, type="sentence_transformers.sparse_encoder.models.SpladePooling"), "sparse vectors"),
        (with_module(1, type="pylate.models.Dense.Dense"), "late interaction"),
        (with_module(0, type="custom_st.Transformer"), "custom_st.Transformer, and no code from a checkpoint is run"),
        (with_module(0, type="sentence_transformers.models.StaticEmbedding"), "StaticEmbedding in place 1"),
        (with_module(1, type="sentence_transformers.models.LSTM"), "LSTM in place 2"),
        (with_module(1, path="../1_Pooling"), "outside the checkpoint"),
        (lambda folder: (folder / "modules.json").write_text("{}"), "should hold a list of modules"),
        (without_pooling, "has no Pooling"),
        (with_keys("sentence_bert_config.json", config_args={"is_decoder": True}), "overrides is_decoder"),
        (with_keys("sentence_bert_config.json", config_kwargs={"hidden_act": "relu"}), "overrides hidden_act"),
        (without("1_Pooling/config.json"), "1_Pooling/config.json is missing"),
        (without("2_Dense/model.safetensors"), "2_Dense/model.safetensors is missing"),
        (with_keys("1_Pooling/config.json", pooling_mode="median"), 'pooling_mode = "median"'),
        (with_keys("1_Pooling/config.json", pooling_mode=["cls", "mean"]), "takes 48 dimensions, but is given 96"),
        (with_keys("2_Dense/config.json", out_features=9), "linear.weight has shape [8, 48]"),
        (with_keys("2_Dense/config.json", activation_function="mine.Tanh"), "the activation mine.Tanh"),
        (with_keys("2_Dense/config.json", module_input_name="token_embeddings"), "not on the pooled vector"),
        (with_keys("config_sentence_transformers.json", model_type="CrossEncoder"), "gives 8 scores"),
        (with_keys("sentence_bert_config.json", transformer_task="fill-mask"), "transformer_task is fill-mask"),
        (with_keys("config.json", auto_map={"AutoModel": "mine.JinaBertModel"}), "computed by mine.JinaBertModel"),
        (with_keys("config.json", position_embedding_type="alibi"), "position_embedding_type = alibi"),
        (with_keys("config.json", architectures=["BertForTokenClassification"]), "labels each token"),
        (with_keys("config.json", num_hidden_layers=3), "layer.2.output.dense.weight is missing"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_reason(folder, edit, reason):
    edit(folder)
    assert reason in problem_of(folder)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"shards.tensor_parallel": 2}, "shards.tensor_parallel must be 1"),
        ({"model.quantize": "int8"}, "model.quantize needs a decoder"),
        ({"model.max_context": 97}, "takes from 2 to 96"),
        ({"model.task": "rerank"}, "a model whose task is embed"),
        ({"model.adapters": '{ sql = "/nowhere" }'}, "model.adapters needs a model that generates"),
    ],
)
def test_settings_that_an_encoder_cannot_obey(made, settings, reason):
    assert reason in problem_of(made, settings)


def test_overrides_that_change_nothing_are_accepted(folder):
    edit_json(folder / "sentence_bert_config.json", config_args={"hidden_act": "gelu", "trust_remote_code": True})
    assert not problem_of(folder)


def test_a_classifier_needs_one_label_and_its_tensors(tmp_path):
    assert "a classifier with 3 labels" in problem_of(makers.classifier(tmp_path, num_labels=3))
    checkpoints.edit_tensors(makers.classifier(tmp_path), lambda tensors: checkpoints.renamed(tensors, {"classi": "x"}))
    assert "classifier.weight is missing" in problem_of(tmp_path)


def test_an_embedder_that_calls_itself_causal_is_no_chat_model(tmp_path):
    plan = preflight(makers.embedder(tmp_path, "qwen3", ("lasttoken",))).plan
    assert (plan.model.pooling.task, plan.model.pooling.dimensions, plan.draft_tokens) == ("embed", 48, 0)
    assert not plan.warnings


def test_the_task_setting_decides_for_a_decoder(tiny, tmp_path):
    assert not preflight(tiny).plan.model.HasField("pooling")
    assert preflight(tiny, {"model.task": "embed"}).plan.model.pooling.task == "embed"
    makers.write_modules(checkpoints.copy(tiny, tmp_path))
    checked = preflight(tmp_path, {"model.task": "generate"})
    assert not checked.problems
    assert not checked.plan.model.HasField("pooling")


def test_the_longest_input(folder):
    def longest(settings=None):
        return preflight(folder, settings).plan.max_context

    assert (longest(), longest({"model.max_context": 90})) == (20, 90)
    (folder / "sentence_bert_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", model_max_length=33)
    assert longest() == 33
    edit_json(folder / "tokenizer_config.json", model_max_length=10**30)
    assert longest() == 96
    edit_json(folder / "config.json", model_type="roberta", pad_token_id=1)
    assert longest() == 94


def test_an_encoder_has_no_cache_and_one_rank_on_each_gpu(made):
    plan = preflight(made, {"shards.max_step_tokens": 8, "shards.max_batch_size": 4}, machine("A100", "A100")).plan
    assert [(len(replica.devices), replica.cache_bytes) for replica in plan.replicas] == [(1, 0), (1, 0)]
    assert plan.max_step_tokens == 20  # a whole input


@pytest.mark.parametrize("lower_case", [True, False])
def test_a_tokenizer_from_vocab_txt_alone(folder, lower_case):
    from transformers import AutoTokenizer

    vocabulary = makers.wordpiece_vocabulary(0)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in sorted(vocabulary, key=vocabulary.get)))
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower_case}))
    ours = Tokenizer.from_file(preflight(folder).plan.model.tokenizer_file)
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        encoded = ours.encode("A Query", f"{text}.")
        expected = theirs("A Query", f"{text}.")
        assert (encoded.ids, encoded.type_ids) == (expected["input_ids"], expected["token_type_ids"])


def test_a_gguf_file_tells_its_pooling(tmp_path):
    source = checkpoints.make(tmp_path / "source", "qwen3", head_dim=16, tie_word_embeddings=True)
    gguf_files.convert(source, tmp_path / "embed.gguf", keys={"qwen3.pooling_type": 3})
    expected = LocalPooler(makers.write_modules(source, ("lasttoken",))).vectors([submit([5, 6, 7])])
    assert_close(LocalPooler(tmp_path / "embed.gguf").vectors([submit([5, 6, 7])]), expected)


@pytest.mark.parametrize("adds_end", [False, True])
def test_a_gguf_embedder_without_an_end_token_gets_a_note(adds_end):
    metadata = {"general.architecture": "qwen3", "qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": adds_end}
    notes = find_pooling_in_gguf(metadata, "auto").notes
    assert any("adds no end token" in note for note in notes) != adds_end


def test_the_plan_counts_an_encoders_weights_as_it_holds_them(tmp_path):
    makers.embedder(tmp_path, dtype=torch.float16)
    stored = load_file(tmp_path / "model.safetensors")
    elements = sum(tensor.numel() for name, tensor in stored.items() if not name.startswith("pooler"))
    assert preflight(tmp_path).plan.replicas[0].weight_bytes == 4 * elements
    assert preflight(tmp_path, hardware=machine("A100")).plan.replicas[0].weight_bytes == 2 * elements


def test_a_decoder_with_a_long_context_gets_a_cache_for_one_input_and_not_the_whole_card(tmp_path):
    makers.embedder(tmp_path, "qwen3", ("lasttoken",), max_position_embeddings=40960, max_seq_length=32768)
    plan = preflight(tmp_path, hardware=machine("A100")).plan
    assert (plan.max_context, plan.replicas[0].cache_tokens, plan.replicas[0].cache_is_fixed) == (32768, 32768, True)
