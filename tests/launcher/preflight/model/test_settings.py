"""What preflight makes of a checkpoint's config.json, added tokens, stop tokens and chat template."""

import pytest

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import RequestError
from launcher.router.requests.served_model import ServedModel
from tests.support import checkpoints
from tests.support.checkpoints import edit_json
from tests.support.local import preflight


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path / "my model")


def refusal(folder, settings=None):
    result = preflight(folder, settings)
    assert result.exit_code == 78
    assert not result.HasField("plan")
    return "\n".join(result.problems)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        (
            {"rope_scaling": {"rope_type": "spiral"}},
            "RoPE type 'spiral' in config.json is not supported; these are: default",
        ),
        ({"hidden_act": "xielu"}, 'hidden_act = "xielu", which should be one of silu'),
        ({"hidden_size": "96"}, 'hidden_size = "96", which should be a positive integer'),
        ({"num_hidden_layers": ...}, "config.json lacks num_hidden_layers"),
        ({"num_key_value_heads": 4}, "6 heads, which 4 KV heads do not divide"),
        ({"vocab_size": 900}, "the tokenizer has 1,024 tokens but the model only 900"),
        ({"model_type": ...}, "has no model_type"),
    ],
)
def test_a_config_is_refused_rather_than_defaulted(folder, change, message):
    edit_json(folder / "config.json", **change)
    assert message in refusal(folder)


def test_an_added_token_past_the_embedding_is_refused_in_a_prompt_not_at_the_start(folder):
    added = {str(index): {"content": f"<{index}>", "special": True} for index in range(1024, 1032)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    generation = ServedModel(preflight(folder).plan)
    assert generation.encode("<1030>", ServerConfig()).tokens == [1030]
    with pytest.raises(RequestError, match="holds '<1031>', for which the model has no embedding"):
        generation.encode("<1031>", ServerConfig())


def test_yarn_lengthens_the_context_as_qwen_documents_it(folder):
    edit_json(
        folder / "config.json", rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    )
    assert preflight(folder).plan.max_context == 16384


def test_stop_ids_are_the_union_of_all_three_places(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[9, 11, 99999])
    assert preflight(folder).plan.model.stop_token_ids == [checkpoints.EOS, 7, 9, 11]


def test_the_chat_template_is_found_wherever_it_is(folder):
    def found():
        return preflight(folder).plan.model.chat_template[0]

    source = "{{ messages[0].content }}"
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=[{"name": "rag", "template": "0"}, {"name": "default", "template": f"1{source}"}],
    )
    assert found() == "1"
    edit_json(folder / "chat_template.json", chat_template=f"2{source}")
    assert found() == "2"
    (folder / "chat_template.jinja").write_text(f"3{source}", encoding="utf-8-sig")
    assert found() == "3"


@pytest.mark.parametrize(
    ("source", "reason"),
    [(None, "has no chat template"), ("Assistant:", "drops the user's message"), ("{% if", "not a valid Jinja")],
)
def test_without_a_usable_template_completions_still_work_and_chat_says_why(folder, source, reason):
    edit_json(folder / "tokenizer_config.json", chat_template=source)
    model = preflight(folder).plan.model
    assert model.chat_template == ""
    assert reason in model.no_chat_reason


def test_another_tools_json_is_not_taken_for_a_template(folder):
    (folder / "t.json").write_text('{"model_name": "internlm2", "user": "<|im_start|>user\\n"}')
    assert "perhaps another tool's format" in refusal(folder, {"model.chat_template": str(folder / "t.json")})
