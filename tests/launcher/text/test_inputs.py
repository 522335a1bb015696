"""Texts become the very tokens that sentence-transformers gives its model, from the checkpoint's files on."""

import json

import pytest
from tokenizers import Tokenizer

from launcher.config.schema import ServerConfig
from launcher.router.api.retrieval.bodies import read_embeddings, read_rerank
from launcher.router.requests.errors import RequestError
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.engine_pb2 import Submit
from tests.support import checkpoints
from tests.support.local import preflight
from tests.support.pooling import reference, tiny

LONG = "The for statement is used to iterate over the elements of a sequence. " * 12
TEXTS = [*filter(None, reference.TEXTS), "  Spaces Around  ", "ΟΔΟΣ [SEP] <|im_end|>", LONG]
PAIRS = [(query, text) for query in ("Which Loop?", LONG[:150], LONG) for text in (*TEXTS, LONG[:150], LONG + "more")]
PROMPTS = {"query": "Find this: ", "passage": "a passage: "}
ONLY_PAIRS = "{% for m in messages if m.role != 'user' %}{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}Answer:"
ONLY_CHATS = "{% for m in messages if m.role == 'user' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


class Inputs:
    def __init__(self, folder, settings=None, **limits):
        checked = preflight(folder, settings)
        assert not checked.problems
        self.model = ServedModel(checked.plan)
        self._bench = Workbench(self.model, ServerConfig(**limits), is_in_helper=True)

    def __call__(self, **body):
        read = read_rerank if "documents" in body else read_embeddings
        prepared, self.style = read(self._bench, json.dumps(body).encode())
        return list(map(Submit.FromString, prepared.submits))

    def of_pairs(self, pairs, **fields):
        return [self(query=query, documents=[text], truncate=True, **fields)[0] for query, text in pairs]

    def refusal(self, **body):
        with pytest.raises(RequestError) as raised:
            self(**body)
        return str(raised.value)


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tiny.embedder(tmp_path_factory.mktemp("bert"), prompts=PROMPTS, include_prompt=False, max_seq_length=20)
    checkpoints.edit_json(folder / "config_sentence_transformers.json", default_prompt_name="passage")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=30)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def embed(prompted):
    return Inputs(prompted)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, PROMPTS["passage"]),
        ({"prompt_name": "query"}, PROMPTS["query"]),
        ({"input_type": "search_query"}, PROMPTS["query"]),
        ({"task": "retrieval.passage"}, PROMPTS["passage"]),
        ({"input_type": "clustering"}, PROMPTS["passage"]),
        ({"instruction": "Any words. "}, "Any words. "),
        ({"instruction": ""}, ""),
    ],
)
def test_a_prompt_stands_before_the_text_and_out_of_the_pool(prompted, embed, fields, prompt):
    assert embed(input=TEXTS, truncate=True, **fields) == reference.embed(prompted, TEXTS, prompt).submits


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoders_text_is_lowered_and_keeps_its_end_token(tmp_path, side):
    folder = tiny.embedder(tmp_path, "qwen3", ("lasttoken",), prompts=PROMPTS)
    checkpoints.edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    checkpoints.edit_json(folder / "tokenizer_config.json", truncation_side=side, chat_template=ONLY_CHATS)
    expected = reference.embed(folder, TEXTS, PROMPTS["query"]).submits
    assert Inputs(folder)(input=TEXTS, input_type="query", truncate=True) == expected


def test_a_bare_decoder_embeds_through_its_chat_template(tmp_path):
    folder = tiny.bare(tmp_path, "qwen3", "AutoModelForCausalLM")
    (folder / "chat_template.jinja").write_text(ONLY_CHATS)
    inputs = Inputs(folder, {"model.task": "embed"})
    assert inputs(input=TEXTS, truncate=True) == reference.embed(folder, TEXTS).submits


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "qwen3"])
def test_a_pair_has_its_token_types_and_the_longer_text_is_cut_first(tmp_path, model_type):
    folder = tiny.classifier(tmp_path, model_type)
    assert Inputs(folder).of_pairs(PAIRS) == reference.rerank(folder, PAIRS).submits


@pytest.mark.parametrize("template", [tiny.RERANKER_TEMPLATE, ONLY_PAIRS], ids=["any role", "no use for chats"])
def test_a_causal_rerankers_template_keeps_its_end(tmp_path, template):
    folder = tiny.causal_reranker(tmp_path)
    (folder / "chat_template.jinja").write_text(template)
    assert Inputs(folder).of_pairs(PAIRS) == reference.rerank(folder, PAIRS).submits


def test_a_bare_qwen3_reranker_gets_the_prompt_of_its_model_card(tmp_path):
    folder = tiny.causal_reranker(tmp_path, with_modules=False, max_position_embeddings=512)
    (folder / "chat_template.jinja").write_text(ONLY_CHATS)
    inputs = Inputs(folder, {"model.task": "rerank"})
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    for fields, instruction in [({}, usual), ({"instruction": "Find code"}, "Find code")]:
        (submit,) = inputs(query="q", documents=["d"], **fields)
        assert inputs.model.codec.decode(submit.prompt, with_special=True) == (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
            f"<Instruct>: {instruction}\n<Query>: q\n<Document>: d<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )


def test_another_causal_reranker_without_a_template_for_pairs_is_refused(tmp_path):
    folder = tiny.causal_reranker(tmp_path, "llama", with_modules=False)
    (folder / "chat_template.jinja").write_text(ONLY_CHATS)
    (problem,) = preflight(folder, {"model.task": "rerank"}).problems
    assert 'the roles "query" and "document"' in problem


def test_each_way_to_ask_for_a_cut(embed):
    def tokens(**fields):
        return list(embed(input=LONG[:70] + "but not this", instruction="", **fields)[0].prompt)

    whole = embed.model.codec.encode(LONG[:70] + "but not this")
    assert tokens(truncate="END") == tokens(truncate_prompt_tokens=-1) == whole[:19] + whole[-1:]
    assert tokens(truncate="START") == tokens(truncate=True, truncation_direction="Left") == whole[:1] + whole[-19:]
    assert tokens(truncate_prompt_tokens=5) == whole[:4] + whole[-1:]
    assert list(embed(input=[7] * 30, truncate=True)[0].prompt) == [7] * 20


def test_a_document_is_cut_to_max_tokens_per_doc(tmp_path):
    inputs = Inputs(tiny.classifier(tmp_path))
    codec = inputs.model.codec
    (submit,) = inputs(query="a", documents=[{"text": LONG}], max_tokens_per_doc=5)
    assert submit.prompt[submit.pooling.second_segment : -1] == codec.encode(LONG, add_special_tokens=False)[:5]


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ({"input": []}, "input: is empty"),
        ({"input": ["a", ""]}, "input.1: is empty"),
        ({"input": [[1], []]}, "input.1: is empty"),
        ({"input": ["a", [1]]}, "input.1: should be a string"),
        ({"input": [[1], [True]]}, "input.1: should be a list of token ids"),
        ({"input": [[1], [checkpoints.VOCAB]]}, "input.1: token ids should be from 0"),
        ({"input": [[1] * 20, [1] * 21]}, "input.1: has 21 tokens, and this model takes at most 20"),
        ({"input": ["a", "a" * 3000]}, "input.1: has 3000 characters"),
        ({"input": ["a"] * 2049}, "input: should have at most 2048 entries"),
        ({"input": [1], "prompt_name": "query"}, "input: token ids are taken as they are"),
        ({"input": "a", "prompt_name": "title"}, "prompt_name: 'title' is not known for this model; these are: query"),
        ({"input": "a", "input_type": "image"}, "input_type: 'image' is not known"),
        ({"input": "a", "dimensions": 49}, "dimensions: should be at most 48"),
        ({"input": "a", "dimension": 8}, "dimension: is not supported; did you mean dimensions?"),
        ({"input": "a", "output_dimension": 8}, "output_dimension: "),
        ({"input": "a", "normalize": False}, "normalize: cannot be false"),
        ({"input": "a", "truncate": "yes"}, "truncate: should be true, false"),
        ({"input": "a", "truncate_prompt_tokens": 21}, "truncate_prompt_tokens: should be -1, or from 1 to 20"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "input.0: cannot be cut to 2 tokens"),
    ],
)
def test_a_refusal_names_what_is_at_fault(embed, body, refusal):
    assert embed.refusal(**body).startswith(refusal)


def test_max_input_tokens_lowers_the_limit(prompted):
    inputs = Inputs(prompted, max_input_tokens=10)
    assert "has 11 tokens, and server.max_input_tokens allows at most 10" in inputs.refusal(input=[1] * 11)
    assert len(inputs(input=LONG, instruction="", truncate=True)[0].prompt) == 10
