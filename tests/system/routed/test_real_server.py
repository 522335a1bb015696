"""`transformers serve`, which knows nothing of this project, behind the launcher."""

import sys
from pathlib import Path

import pytest

from tests.support.routed.servers import sdk, signal_worker, worker, worker_table
from tests.support.server import free_port

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.long
def test_a_third_party_server_answers_through_our_port_before_and_after_a_kill(route, smol):
    model = str(smol)
    port = free_port()
    program = str(Path(sys.executable).with_name("transformers"))
    table = worker_table(
        port=port,
        command=[program, "serve", model, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"],
        ready_url=f"http://127.0.0.1:{port}/health",
        serves=[model],
    )
    server = route(table, settings={"server.api_key": "key"})
    with sdk(server, "key") as client:
        asked = {"model": model, "messages": QUESTION, "max_tokens": 10, "temperature": 0}
        chunks = client.chat.completions.create(**asked, stream=True)  # it is still starting
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        assert "Paris" in streamed

        server.http.headers["authorization"] = "Bearer key"
        signal_worker(server)
        assert client.chat.completions.create(**asked).choices[0].message.content == streamed
    assert worker(server)["restarts"] == 1
