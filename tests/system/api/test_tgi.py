"""TGI's API and command line, through TGI's clients."""

import asyncio
import json
import re

import pytest
import text_generation
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.checkpoints import EOS
from tests.support.server import command

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
PROMPT = "The for statement"
TWELVE_TOKENS = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "top_k": None, "adapter_id": None}}


@pytest.fixture
def greedy(plain):
    """The answer over gRPC, with which TGI's should agree."""
    return plain.client.generate(PROMPT, max_tokens=12, temperature=0, logprobs=0)


def test_the_text_generation_client_gets_a_whole_answer_with_details(plain, greedy):
    client = text_generation.Client(plain.url)
    answer = client.generate(PROMPT, max_new_tokens=12, decoder_input_details=True, top_n_tokens=2)
    assert answer.generated_text == greedy.text
    details = answer.details
    assert [token.id for token in details.tokens] == greedy.token_ids
    assert [token.logprob for token in details.tokens] == pytest.approx(greedy.logprobs)
    assert details.finish_reason == "length"
    assert details.generated_tokens == 12
    assert details.seed is None
    assert "".join(token.text for token in details.prefill) == PROMPT
    assert [alternatives[0].id for alternatives in details.top_tokens] == greedy.token_ids


def test_the_text_generation_client_streams(plain, greedy):
    events = list(text_generation.Client(plain.url).generate_stream(PROMPT, max_new_tokens=12))
    assert "".join(event.token.text for event in events) == greedy.text
    assert events[-1].generated_text == greedy.text
    assert {(event.generated_text, event.details) for event in events[:-1]} == {(None, None)}


def test_the_asynchronous_text_generation_client_gets_the_full_text(plain, greedy):
    client = text_generation.AsyncClient(plain.url)
    answer = asyncio.run(client.generate(PROMPT, max_new_tokens=12, return_full_text=True))
    assert answer.generated_text == PROMPT + greedy.text


def test_both_clients_raise_their_own_error_for_a_refusal(plain):
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens: 5000 does not fit"):
        text_generation.Client(plain.url).generate(PROMPT, max_new_tokens=5000)
    with pytest.raises(ValidationError, match="typical_p"):
        InferenceClient(plain.url).text_generation(PROMPT, typical_p=0.5)


def test_the_inference_client_generates_text(plain, greedy):
    generate = InferenceClient(plain.url).text_generation
    assert generate(PROMPT, max_new_tokens=12) == greedy.text
    assert "".join(generate(PROMPT, max_new_tokens=12, stream=True)) == greedy.text

    sampled = generate(PROMPT, max_new_tokens=8, do_sample=True, details=True)
    repeated = generate(PROMPT, max_new_tokens=8, do_sample=True, seed=sampled.details.seed)
    assert repeated == sampled.generated_text

    four_digits = r"\d{4}"
    assert re.fullmatch(four_digits, generate(PROMPT, grammar={"type": "regex", "value": four_digits}))


def test_the_inference_client_chats(plain):
    client = InferenceClient(plain.url)
    messages = [{"role": "user", "content": "hi"}]
    options = {"max_tokens": 5, "temperature": 0}
    expected = plain.client.generate(messages, **options).text
    assert client.chat_completion(messages, **options).choices[0].message.content == expected
    chunks = client.chat_completion(messages, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


def test_the_inference_client_reads_the_info_and_the_health(plain):
    endpoint = InferenceClient(plain.url, provider="hf-inference")
    assert endpoint.get_endpoint_info()["max_total_tokens"] == 4096
    assert endpoint.health_check() is True


def test_the_shapes_of_whole_answers(plain, greedy):
    assert plain.post("/", **TWELVE_TOKENS, stream=False).json() == [{"generated_text": greedy.text}]
    assert plain.post("/generate", **TWELVE_TOKENS).json() == {"generated_text": greedy.text}
    refused = plain.post("/generate", inputs="")
    assert refused.status_code == 422
    assert refused.json() == {"error": "inputs: is empty", "error_type": "validation"}


def test_the_shape_of_a_stream(plain, greedy):
    blocks = plain.post("/generate_stream", **TWELVE_TOKENS).text.split("\n\n")
    events = [json.loads(block.removeprefix("data:")) for block in blocks if block.startswith("data:")]
    assert [event["token"]["id"] for event in events] == greedy.token_ids
    assert events[0]["token"].keys() == {"id", "text", "logprob", "special"}


def test_tokenize_gives_the_ids_and_their_texts(plain):
    tokens = plain.post("/tokenize", inputs=PROMPT).json()
    assert [token["id"] for token in tokens] == plain.client.tokenize(PROMPT)
    assert "".join(token["text"] for token in tokens) == PROMPT


def generate_with_details(server, inputs, **parameters):
    return server.post("/generate", inputs=inputs, parameters={"details": True, **parameters}).json()


def test_a_stop_sequence_stays_in_the_text(plain, greedy):
    stop = re.search(r"[a-z]{2,}", greedy.text[3:])[0]
    answer = generate_with_details(plain, PROMPT, stop=[stop])
    assert answer["details"]["finish_reason"] == "stop_sequence"
    assert stop in answer["generated_text"]
    assert greedy.text.startswith(answer["generated_text"])


def test_the_end_token_is_listed_as_special(plain):
    details = generate_with_details(plain, PROMPT, grammar={"type": "regex", "value": "a"})["details"]
    assert details["finish_reason"] == "eos_token"
    assert details["tokens"][-1]["id"] == EOS
    assert details["tokens"][-1]["special"] is True


def test_truncation_keeps_the_end_of_the_prompt(plain, greedy):
    too_long = "x\n" * 5000 + PROMPT
    answer = generate_with_details(plain, too_long, truncate=greedy.prompt_tokens, max_new_tokens=12)
    assert answer["generated_text"] == greedy.text


def test_tgis_command_line(launch, tiny):
    flags = """
        --num_shard 1 --hostname 127.0.0.1 -p 0 --max-input-length=10 --max-total-tokens 64 --max-batch-size 2
        --max-batch-prefill-tokens 32 --max-concurrent-requests 1 --max-stop-sequences 1 --dtype float32
        --cuda-memory-fraction 0.5 --json-output --master-port 29500 --trust-remote-code
    """
    arguments = ["--model-id", tiny, *flags.split()]
    server = launch({"server.http_port": None}, model=None, arguments=arguments, forked=True)
    limits = {"max_input_tokens": 10, "max_total_tokens": 64, "max_batch_size": 2, "max_concurrent_requests": 1}
    assert limits.items() <= server.get("/info").json().items()
    assert server.post("/generate", inputs="a\n" * 10).status_code == 422
    assert server.post("/generate", inputs="a", parameters={"stop": ["a", "b"]}).status_code == 422
    remarks = [event for event in server.events() if "is not needed" in event["event"]]
    assert len(remarks) == 2


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("--sharded true", 2, "no such option: --sharded"),
        ("--model-id a/b --port", 2, "--port needs a value"),
        ("--model-id a/b --num-shard many", 78, "--num-shard"),
    ],
)
def test_a_bad_flag_is_named(arguments, exit_code, message):
    result = command("run", *arguments.split())
    assert result.returncode == exit_code
    assert message in result.stderr
