"""A GGUF file in a real server."""

import signal

import pytest

from tests.support import checkpoints, oracle
from tests.support.formats import gguf_files
from tests.support.streams import GATE, Stream, held_stream, release

SAMPLED = {"temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("wide"), "llama", **gguf_files.WIDE)


def like_q4_k_m(name):
    return "Q6_K" if name.endswith(("attn_v.weight", "ffn_down.weight")) else "Q4_K"


def chat(server, model):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
    answer = server.post("/v1/chat/completions", model=str(model), **body).json()
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.long)])
def test_it_chats_survives_a_kill_and_is_reloaded(launch, wide, tmp_path, ranks):
    path = gguf_files.convert(wide, tmp_path / "model.gguf", like_q4_k_m, twin=tmp_path / "twin")
    settings = {"model.dtype": "float32", "shards.tensor_parallel": ranks}
    server = launch(settings, model=path, fault=GATE, forked=True)
    oracle.assert_served(server, tmp_path / "twin", oracle.random_prompts([5, 40]), 8)

    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    completion = server.post("/v1/completions", prompt=prompt, max_tokens=8, temperature=0).json()
    before = chat(server, path)
    assert before == (len(checkpoints.byte_level_tokenizer().encode(prompt)), completion["choices"][0]["text"])

    undisturbed = Stream(server, "Once", **SAMPLED).result()
    stream = held_stream(server, "Once", **SAMPLED)
    server.kill_shard(rank=ranks - 1)
    release(server)
    assert stream.result() == undisturbed
    server.wait_restarts(1)

    gguf_files.convert(wide, tmp_path / "new.gguf", "Q8_0", twin=tmp_path / "new twin").rename(path)
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reloaded")
    oracle.assert_served(server, tmp_path / "new twin", oracle.random_prompts([5]), 8)
