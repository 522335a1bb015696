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


@pytest.fixture
def greedy(plain):
    return plain.client.generate(PROMPT, max_tokens=12, temperature=0, logprobs=0)


def test_the_text_generation_client(plain, greedy):
    client = text_generation.Client(plain.url)
    whole = client.generate(PROMPT, max_new_tokens=12, decoder_input_details=True, top_n_tokens=2)
    details = whole.details
    assert (whole.generated_text, [token.id for token in details.tokens]) == (greedy.text, greedy.token_ids)
    assert [token.logprob for token in details.tokens] == pytest.approx(greedy.logprobs)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 12, None)
    assert "".join(token.text for token in details.prefill) == PROMPT
    assert [top[0].id for top in details.top_tokens] == greedy.token_ids

    *pieces, last = client.generate_stream(PROMPT, max_new_tokens=12)
    assert "".join(piece.token.text for piece in [*pieces, last]) == last.generated_text == greedy.text
    assert {(piece.generated_text, piece.details) for piece in pieces} == {(None, None)}

    answer = asyncio.run(
        text_generation.AsyncClient(plain.url).generate(PROMPT, max_new_tokens=12, return_full_text=True)
    )
    assert answer.generated_text == PROMPT + greedy.text
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens: 5000 does not fit"):
        client.generate(PROMPT, max_new_tokens=5000)


def test_the_inference_client(plain, greedy):
    client = InferenceClient(plain.url)
    assert client.text_generation(PROMPT, max_new_tokens=12) == greedy.text
    assert "".join(client.text_generation(PROMPT, max_new_tokens=12, stream=True)) == greedy.text
    sampled = client.text_generation(PROMPT, max_new_tokens=8, do_sample=True, details=True)
    assert (
        client.text_generation(PROMPT, max_new_tokens=8, do_sample=True, seed=sampled.details.seed)
        == sampled.generated_text
    )
    assert re.fullmatch(r"\d{4}", client.text_generation(PROMPT, grammar={"type": "regex", "value": r"\d{4}"}))
    endpoint = InferenceClient(plain.url, provider="hf-inference")
    assert (endpoint.get_endpoint_info()["max_total_tokens"], endpoint.health_check()) == (4096, True)
    with pytest.raises(ValidationError, match="typical_p"):
        client.text_generation(PROMPT, typical_p=0.5)

    messages, asked = [{"role": "user", "content": "hi"}], {"max_tokens": 5, "temperature": 0}
    expected = plain.client.generate(messages, **asked).text
    assert client.chat_completion(messages, **asked).choices[0].message.content == expected
    assert (
        "".join(each.choices[0].delta.content for each in client.chat_completion(messages, stream=True, **asked))
        == expected
    )


def test_the_shapes_on_the_wire(plain, greedy):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "top_k": None, "adapter_id": None}}
    assert plain.post("/", **body, stream=False).json() == [{"generated_text": greedy.text}]
    assert plain.post("/generate", **body).json() == {"generated_text": greedy.text}
    text = plain.post("/generate_stream", **body).text
    events = [json.loads(line.removeprefix("data:")) for line in text.split("\n\n") if line.startswith("data:")]
    assert [event["token"]["id"] for event in events] == greedy.token_ids
    assert events[0]["token"].keys() == {"id", "text", "logprob", "special"}
    refused = plain.post("/generate", inputs="")
    assert (refused.status_code, refused.json()) == (422, {"error": "inputs: is empty", "error_type": "validation"})
    located = plain.post("/tokenize", inputs=PROMPT).json()
    assert [each["id"] for each in located] == plain.client.tokenize(PROMPT)
    assert "".join(each["text"] for each in located) == PROMPT


def test_finish_reasons_and_truncation(plain, greedy):
    def generate(inputs=PROMPT, **parameters):
        return plain.post("/generate", inputs=inputs, parameters={"details": True, **parameters}).json()

    stop = re.search(r"[a-z]{2,}", greedy.text[3:])[0]
    stopped = generate(stop=[stop])
    assert stopped["details"]["finish_reason"] == "stop_sequence"
    assert stop in stopped["generated_text"]
    assert greedy.text.startswith(stopped["generated_text"])
    ended = generate(grammar={"type": "regex", "value": "a"})["details"]
    assert (ended["finish_reason"], ended["tokens"][-1]["id"], ended["tokens"][-1]["special"]) == (
        "eos_token",
        EOS,
        True,
    )
    cut = generate("x\n" * 5000 + PROMPT, truncate=greedy.prompt_tokens, max_new_tokens=12)
    assert cut["generated_text"] == greedy.text


def test_tgis_command_line(launch, tiny):
    flags = "--num_shard 1 --hostname 127.0.0.1 -p 0 --max-input-length=10 --max-total-tokens 64 --max-batch-size 2"
    flags += " --max-batch-prefill-tokens 32 --max-concurrent-requests 1 --max-stop-sequences 1 --dtype float32"
    flags += " --cuda-memory-fraction 0.5 --json-output --master-port 29500 --trust-remote-code"
    server = launch({"server.http_port": None}, model=None, arguments=["--model-id", tiny, *flags.split()])
    limits = {"max_input_tokens": 10, "max_total_tokens": 64, "max_batch_size": 2, "max_concurrent_requests": 1}
    assert limits.items() <= server.get("/info").json().items()
    assert server.post("/generate", inputs="a\n" * 10).status_code == 422
    assert server.post("/generate", inputs="a", parameters={"stop": ["a", "b"]}).status_code == 422
    assert sum("is not needed" in event["event"] for event in server.events()) == 2


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--sharded true", 2, "no such option: --sharded"),
        ("--model-id a/b --port", 2, "--port needs a value"),
        ("--model-id a/b --num-shard many", 78, "--num-shard"),
    ],
)
def test_a_bad_flag_is_named(arguments, code, message):
    result = command("run", *arguments.split())
    assert (result.returncode, message in result.stderr) == (code, True)
