"""The manual's retrieval example with its real models, beside an adapter and a server of another project."""

import os
import re
import signal
import sys
import threading
import tomllib
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

from tests.support.formats import adapters
from tests.support.server import alive, free_port

PAGE = Path(__file__).parents[3] / "docs/models/several.md"


def example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


def transformers_serve(model):
    port = free_port()
    program = Path(sys.executable).with_name("transformers")
    return {
        "name": "other",
        "command": [program, "serve", model, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"],
        "url": f"http://127.0.0.1:{port}",
        "ready_url": f"http://127.0.0.1:{port}/health",
        "serves": [model],
    }


class Asker(threading.Thread):
    """Keeps asking one thing, until the block ends."""

    def __init__(self, ask):
        super().__init__(daemon=True)
        self.answers = []
        self._ask = ask
        self._is_over = False

    def run(self):
        while not self._is_over:
            try:
                self.answers.append(self._ask())
            except openai.OpenAIError as error:
                self.answers.append(repr(error))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_over = True
        self.join()


@pytest.mark.long
def test_one_config_serves_all_and_no_kill_fails_a_request(launch, config, smol, tmp_path, capsys):
    models = {table.pop("served_name"): table for table in tomllib.loads(example("toml"))["model"]}
    models["chat"]["adapters"] = {"tuned": adapters.make(smol, tmp_path / "adapter", spread=0.06, r=16)}
    arguments = [config.write(models, [transformers_serve(smol)])]
    server = launch({"supervisor.spares": 1}, model=None, arguments=arguments)

    exec(example("python").replace("http://127.0.0.1:8000", server.url), {})
    assert "30 days" in capsys.readouterr().out

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == ["chat", "tuned", "embed", "rerank", str(smol)]

    def chat(model, text="Write a poem."):
        messages = [{"role": "user", "content": text}]
        answer = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=12)
        return answer.choices[0].message.content

    def embed():
        first, second = client.embeddings.create(model="embed", input=["A cat sits.", "A kitten sits."]).data
        return sum(one * other for one, other in zip(first.embedding, second.embedding, strict=True)) > 0.7

    def rerank():
        body = {"model": "rerank", "query": "Capital of France?", "documents": ["Rome is old.", "It is Paris."]}
        return client.post("/rerank", body=body, cast_to=object)["results"][0]["index"]

    asks = [
        lambda: chat("chat"),
        lambda: chat("tuned"),
        lambda: chat(str(smol), "What is the capital of France?"),
        embed,
        rerank,
    ]
    expected = [ask() for ask in asks]
    assert expected[1] != expected[0]
    assert "Paris" in expected[2]
    assert expected[3:] == [True, 1]

    def pids():
        status = server.status()
        shards = {replica["model"]: replica["shards"][0]["pid"] for replica in status["replicas"]}
        return shards | {worker["name"]: worker["pid"] for worker in status["workers"]}

    with ExitStack() as stack:
        askers = [stack.enter_context(Asker(ask)) for ask in asks]
        for victim in ("chat", "embed", "rerank", "other"):
            before = pids()
            os.kill(before[victim], signal.SIGKILL)
            server.wait(lambda pid=before[victim]: not alive(pid))
            counts = [len(asker.answers) for asker in askers]
            for asker, count in zip(askers, counts, strict=True):
                server.wait(lambda asker=asker, count=count: len(asker.answers) > count + 1, "more answers")
            server.wait_healthy()
            assert [name for name, pid in pids().items() if pid != before[name]] == [victim]
    assert [set(asker.answers) for asker in askers] == [{answer} for answer in expected]
    assert server.incidents("model", "worker") == [("chat", None), ("embed", None), ("rerank", None), (None, "other")]
