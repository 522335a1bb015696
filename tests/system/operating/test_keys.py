"""Named keys on a real server, with the clients that teams use."""

import json
import os
import signal

import anthropic
import httpx
import openai
import pytest
from typer.testing import CliRunner

from launcher import Client, ClientError
from launcher.cli import app
from tests.support.formats import adapters
from tests.support.pooling.tiny import embedder
from tests.support.routed.servers import notes, worker_table
from tests.support.server import Server, forked_command
from tests.support.streams import GATE, Stream, held_stream, release

SECRET = "sk-secret"  # each key's is this and its name
HELLO = [{"role": "user", "content": "Hello"}]
CONFIG = """
[[model]]
id = "embedder"
served_name = "embed"
load = "demand"

[[model]]
id = "{tiny}"
served_name = "chat"
aliases = ["gpt-4o"]
adapters = {{ sql = "sql" }}
shards = {{ max_batch_size = 2 }}

[[key]]
name = "ops"
key = "sk-secret-ops"
admin = true

[[key]]
name = "batch"
key_file = "batch.key"
models = ["gpt-4o"]
priority = 10
max_requests = 2

[[key]]
name = "search"
key = "sk-secret-search"
models = ["embed", "sql", "speech-1"]

[[key]]
name = "watcher"
key = "sk-secret-watcher"
models = []
"""
NOTE_PRIORITIES = """
@around("shard.engine.sequence:SequenceState.__init__")
def note(init, sequence, submit):
    init(sequence, submit)
    with open(folder / "priorities", "a") as notes:
        print(sequence.priority, file=notes)
"""


class Team:
    """Clients with one key. It can stand for the server in a `Stream`."""

    def __init__(self, server, name):
        secret = f"{SECRET}-{name}"
        self.url = server.url
        self.trigger = server.trigger
        self.http = httpx.Client(base_url=server.url, headers={"x-api-key": secret}, timeout=120, trust_env=False)
        self.client = Client(server.grpc, api_key=secret)
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=secret, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=server.url, api_key=secret, max_retries=0)

    def close(self):
        for client in (self.http, self.client, self.openai, self.anthropic):
            client.close()


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    adapters.make(tiny, folder / "sql")
    embedder(folder / "embedder")
    (folder / "batch.key").write_text(f"{SECRET}-batch\n")
    config = folder / "config.toml"
    config.write_text(CONFIG.format(tiny=tiny) + worker_table(serves=["speech-1", "speech-2"]))
    with Server(None, folder, arguments=[config], fault=GATE + NOTE_PRIORITIES, forked=True) as server:
        server.http.headers["x-api-key"] = f"{SECRET}-ops"
        yield server.wait_ready()


@pytest.fixture
def team(keyed):
    teams = []

    def connect(name):
        teams.append(Team(keyed, name))
        return teams[-1]

    yield connect
    (keyed.folder / "closed").unlink(missing_ok=True)
    for each in teams:
        each.close()
    keyed.wait(lambda: keyed.metric("launcher_key_requests_live") == 0, "every key's places to be freed")
    assert SECRET not in keyed.log_path.read_text() + keyed.get("/status").text + keyed.get("/metrics").text


def logged(server, event, key):
    return server.wait(lambda: [line for line in server.events(event) if line.get("key") == key], event)


def test_a_key_is_refused_other_models_on_every_route_and_loads_none(keyed, team):
    batch = team("batch")
    assert [model.id for model in batch.openai.models.list()] == ["chat", "gpt-4o"]
    assert batch.openai.completions.create(model="chat", prompt="a", max_tokens=1).model == "chat"
    assert batch.anthropic.messages.create(model="gpt-4o", messages=HELLO, max_tokens=1).usage.output_tokens == 1
    with pytest.raises(openai.PermissionDeniedError, match="key batch may not use the model 'embed'"):
        batch.openai.embeddings.create(model="embed", input="a")
    with pytest.raises(anthropic.PermissionDeniedError, match="it may use: 'chat', 'gpt-4o'"):
        batch.anthropic.messages.count_tokens(model="sql", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match=r"these are: 'chat', 'gpt-4o'$"):
        batch.openai.completions.create(model="absent", prompt="a")
    refused = [
        batch.http.get("/v1/models/sql"),
        batch.http.post("/v1/embeddings", json={"input": "a"}),
        batch.http.post("/v1/responses", json={"model": "sql", "input": "a"}),
        batch.http.post("/tokenize", json={"model": "embed", "prompt": "a"}),
        batch.http.post("/generate", json={"inputs": "a", "parameters": {"adapter_id": "sql"}}),
        batch.http.post("/v1/chat/completions", json={"model": "speech-1", "messages": HELLO}),
        batch.http.post("/v1/audio/transcriptions", data={"model": "speech-1"}, files={"file": b"RIFF"}),
        batch.http.get("/v1/audio/voices", params={"model": "speech-1"}),
    ]
    assert [response.status_code for response in refused] == [403] * len(refused)
    client = batch.client
    for call in (client.embed, client.tokenize, client.generate, lambda _, model: client.info(model=model)):
        with pytest.raises(ClientError, match="key batch may not") as caught:
            call("a", model="embed")
        assert caught.value.code == "PERMISSION_DENIED"

    assert {model["name"]: model["state"] for model in keyed.status()["models"]}["embed"] == "unloaded"
    assert notes(keyed) == []
    assert keyed.metric("launcher_key_requests_total", key="batch", outcome="forbidden") == len(refused) + 6
    assert logged(keyed, "request refused", "batch")[0]["outcome"] == "forbidden"


def test_a_key_has_its_own_default_and_may_have_an_adapter_or_a_part_of_a_worker(keyed, team):
    search = team("search")
    assert [model.id for model in search.openai.models.list()] == ["embed", "sql", "speech-1"]
    assert search.http.get("/info").json()["model_id"] == search.client.info()["model"] == "embed"
    assert len(search.client.embed(["a", "b"])) == 2
    assert search.openai.completions.create(model="sql", prompt="a", max_tokens=2, temperature=0).model == "sql"
    for body in ({"prompt": "a"}, {"prompt": "a", "model": "chat"}, {"model": "speech-2"}):
        assert search.http.post("/v1/completions", json=body).status_code == 403

    both_headers = {"authorization": f"Bearer {SECRET}-search"}
    seen = search.http.post("/v1/audio/speech", json={"model": "speech-1"}, headers=both_headers)
    assert seen.json()["text"] == "speech"
    assert SECRET not in seen.text
    keyed.wait(lambda: len(logged(keyed, "request finished", "search")) == 3)
    lines = logged(keyed, "request finished", "search")
    assert [line["model"] for line in lines] == ["embed", "sql", "speech-1"]
    for tokens, field in (("prompt", "prompt_tokens"), ("generated", "completion_tokens")):
        counted = keyed.metric(f"launcher_key_{tokens}_tokens_total", key="search")
        assert counted == sum(line.get(field, 0) for line in lines) > 0


def test_every_protocols_priority_reaches_a_shard_but_never_below_the_keys(keyed, team):
    batch = team("batch")
    chat = {"model": "chat", "messages": HELLO, "max_tokens": 1}
    (keyed.folder / "priorities").write_text("")
    batch.openai.chat.completions.create(**chat)
    batch.openai.chat.completions.create(**chat, extra_body={"priority": 0})
    batch.openai.chat.completions.create(**chat, extra_body={"priority": 11})
    batch.openai.responses.create(model="chat", input="a", max_output_tokens=1, extra_body={"priority": 12})
    batch.anthropic.messages.create(**chat, extra_body={"priority": 13})
    batch.client.generate("a", max_tokens=1, priority=2**40)
    search = team("search")
    search.openai.embeddings.create(model="embed", input="a", extra_body={"priority": -1})
    search.client.embed("a", priority=14)
    assert list(map(int, (keyed.folder / "priorities").read_text().split())) == [10, 10, 11, 12, 13, 2**40, 0, 14]


def generate(key, *arguments):
    arguments = ["generate", "--api-key", f"{SECRET}-{key}", "--max-tokens", "8", *arguments]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_generate_finds_the_first_model_that_generates_or_says_that_its_key_has_none(keyed):
    expected = generate("ops", "Once", "--url", keyed.url, "--model", "chat").stdout
    assert expected != generate("ops", "Once", "--url", keyed.url, "--raw").stdout
    for way in (["--url", keyed.url], ["--address", keyed.grpc]):
        assert generate("ops", "Once", *way).stdout == expected
        refused = generate("watcher", "Once", *way)
        assert refused.exit_code == 75
        assert "may use" in refused.stderr


def test_generate_never_asks_a_worker_twice(keyed):
    result = generate("ops", "no stream", "--url", keyed.url, "--model", "speech-1")
    assert (result.exit_code, notes(keyed).count("no stream")) == (75, 1)


def test_the_operators_paths_never_reach_a_worker(keyed):
    before = notes(keyed)
    for path in ("/admin/absent", "/admin/reload", "/ui", "/ui/absent", "/access", "/incidents"):
        assert keyed.http.put(keyed.url + path, json={"model": "speech-1"}).status_code in (404, 405)
    assert notes(keyed) == before


def test_the_limit_holds_over_both_protocols_and_an_urgent_request_overtakes(keyed, team):
    batch = team("batch")
    undisturbed = Stream(batch, "Once", max_tokens=200).result()
    streams = [held_stream(batch, "Once", "http", max_tokens=200, priority=-1), Stream(batch, "Once", max_tokens=200)]
    keyed.wait(lambda: keyed.metric("launcher_key_requests_live", key="batch") == 2)
    with pytest.raises(openai.RateLimitError, match=r"key batch .* key\.max_requests is 2"):
        batch.openai.completions.create(model="chat", prompt="a")
    with pytest.raises(anthropic.RateLimitError):
        batch.anthropic.messages.create(model="chat", messages=HELLO, max_tokens=1)
    with pytest.raises(ClientError, match=r"key\.max_requests is 2"):
        batch.client.generate("a")
    assert keyed.metric("launcher_key_refusals_total", key="batch", limit="key.max_requests") == 3
    assert logged(keyed, "a client met a limit", "batch")[0]["limit"] == "key.max_requests"

    # The batch has two places, and these four choices of a more urgent key take both.
    ended_before = len(logged(keyed, "request finished", "batch"))
    urgent = Stream(team("ops"), "Twice", "http", max_tokens=20, n=4)
    keyed.wait(lambda: keyed.metric("launcher_requests_live", model="chat") == 6)
    release(keyed)
    assert urgent.result().usage[1] == 80
    assert [stream.result().text for stream in streams] == [undisturbed.text] * 2
    keyed.wait(lambda: len(logged(keyed, "request finished", "batch")) == ended_before + 2)
    assert [line["key"] for line in keyed.events("request finished")[-6:]] == ["ops"] * 4 + ["batch"] * 2
    assert keyed.metric("launcher_preemptions_total") >= 1


def test_a_stream_outlives_its_secret_and_then_its_router_and_still_counts(keyed, team):
    old = team("batch")
    undisturbed = Stream(old, "Once", "http").result()
    finished = keyed.metric("launcher_key_requests_total", key="batch", outcome="finished")
    shard = keyed.shard()["pid"]
    assert old.client.info()
    stream = held_stream(old, "Once", "http")
    assert old.http.get("/access").json()["key"] == "batch"

    (keyed.folder / "batch.key").write_text(f"{SECRET}-rotated")
    keyed.process.send_signal(signal.SIGHUP)
    keyed.wait(lambda: old.http.get("/access").status_code == 401, "the open connection to lose its key")
    with pytest.raises(ClientError, match="API key"):
        old.client.info()

    os.kill(keyed.status()["router_pid"], signal.SIGKILL)
    keyed.wait(lambda: keyed.metric("launcher_taken_over_requests_total") == 1)
    assert keyed.metric("launcher_key_requests_live", key="batch") == 1
    new = team("rotated")
    second = Stream(new, "Once", "http")
    keyed.wait(lambda: keyed.metric("launcher_key_requests_live", key="batch") == 2)
    assert new.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
    release(keyed)
    assert stream.result() == second.result() == undisturbed
    keyed.wait_event("reloaded")
    assert keyed.shard()["pid"] == shard
    keyed.wait(lambda: keyed.metric("launcher_key_requests_total", key="batch", outcome="finished") == finished + 2)


@pytest.mark.long
def test_check_shows_no_secret(keyed):
    for flags in ([], ["--json"]):
        result = forked_command("check", keyed.folder / "config.toml", "--set=shards.device=cpu", *flags)
        assert result.returncode == 0
        assert SECRET not in result.stdout + result.stderr
    assert json.loads(result.stdout)["problems"] == []


@pytest.mark.long
def test_without_keys_a_local_connection_may_still_give_commands_after_a_takeover(launch):
    server = launch(forked=True)
    assert server.get("/access").json() == {"key": None, "admin": True, "reason": ""}
    os.kill(server.status()["router_pid"], signal.SIGKILL)
    assert server.get("/access").json()["admin"]
    assert not server.get("/access", headers={"x-forwarded-for": "127.0.0.1"}).json()["admin"]
    assert "launcher_key_" not in server.get("/metrics").text
