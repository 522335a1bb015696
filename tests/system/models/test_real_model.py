"""The shipped config and the real model, through real clients."""

import json
import shlex
from pathlib import Path

import grpc
import openai
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support import oracle
from tests.support.checkpoints import SMOL
from tests.support.server import Server, command
from tests.support.streams import Stream

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def server(smol, tmp_path_factory):
    config = Path(__file__).parents[3] / "config.toml"
    with Server(None, tmp_path_factory.mktemp("real"), {"shards.threads": None}, arguments=[config]) as server:
        yield server.wait_ready()


def test_the_openai_client_streams_a_correct_answer(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chunks = list(client.chat.completions.create(model=SMOL, messages=QUESTION, temperature=0, stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWER
    assert (len(chunks), chunks[-1].choices[0].finish_reason) == (9, "stop")
    assert server.shard()["attention"] == "cpu"


def test_a_client_that_knows_only_reflection_streams_a_correct_answer(server):
    with grpc.insecure_channel(server.grpc) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        (name,) = [name for name in database.get_services() if not name.startswith("grpc.")]
        method = descriptor_pool.DescriptorPool(database).FindServiceByName(name).methods_by_name["GenerateStream"]
        request = message_factory.GetMessageClass(method.input_type)
        response = message_factory.GetMessageClass(method.output_type)
        call = channel.unary_stream(f"/{name}/{method.name}", request.SerializeToString, response.FromString)
        pieces = list(call(request(messages=QUESTION, temperature=0, max_tokens=30)))
    assert name == "shard_proto.v1.Inference"
    assert "".join(piece.text for piece in pieces) == ANSWER
    assert (pieces[-1].finish_reason, pieces[-1].usage.completion_tokens) == ("stop", 8)


def test_the_banners_request_can_be_pasted(server):
    _, url, *_, body = shlex.split(server.events("ready")[0]["example"])
    assert server.http.post(url, content=body).json()["choices"][0]["message"]["content"] == ANSWER


def test_generate_and_chat(server):
    assert command("generate", QUESTION[0]["content"], "--address", server.grpc).stdout == f"{ANSWER}\n"
    talk = "My name is Ada. Say hello.\nWhat is my name?\n"
    result = command("chat", "--address", server.grpc, "--temperature", 0, "--max-tokens", 12, input=talk)
    assert result.returncode == 0
    last = server.wait(lambda: [each for each in server.events("request finished") if each["prompt_tokens"] > 55])
    assert len(last) == 1, "the second question comes with the history"


@pytest.mark.parametrize(
    "lengths", [[40, 3, 9, 17], pytest.param([300, *range(10, 25)], marks=pytest.mark.long)], ids=len
)
def test_concurrent_requests_match_transformers(launch, smol, lengths):
    server = launch({"shards.threads": None, **oracle.UNROUNDED}, model=smol)
    oracle.assert_served(server, smol, oracle.text_prompts(smol, lengths), 8)


def test_a_story_is_the_same_across_a_kill(server):
    asked = {"prompt": "Once upon a time", "protocol": "http", "max_tokens": 70, "temperature": 0.9, "seed": 3}
    expected = Stream(server, **asked).result()
    stream = Stream(server, **asked).wait_tokens(10)
    server.kill_shard()
    assert stream.result() == expected
    assert json.loads(command("status", "--url", server.url, "--json").stdout)["replicas"][0]["restarts"] == 1
