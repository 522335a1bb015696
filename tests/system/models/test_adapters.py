"""Adapters in real servers."""

import shutil
import signal

import pytest

from tests.support import checkpoints, oracle
from tests.support.formats import adapters
from tests.support.streams import GATE, Stream, held_stream, release

(PROMPT,) = oracle.random_prompts([40])


def listed(server):
    return [entry["id"] for entry in server.get("/v1/models").json()["data"]]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_reloads_a_kill_and_files_that_have_gone(launch, tiny, tmp_path, ranks):
    folders = {name: adapters.make(tiny, tmp_path / name, seed) for seed, name in enumerate(("sql", "law", "gone"))}
    file = tmp_path / "config.toml"

    def configure(*names):
        table = ", ".join(f'{name} = "{name}"' for name in names)
        file.write_text(f'[model]\nid = "{tiny}"\nserved_name = "base"\nadapters = {{ {table} }}')

    def reload(*names):
        configure(*names)
        count = len(server.events("reloaded"))
        server.process.send_signal(signal.SIGHUP)
        server.wait_event("reloaded", count + 1)

    def pids():
        return [server.shard(rank=rank)["pid"] for rank in range(ranks)]

    configure()
    server = launch({**oracle.UNROUNDED, "shards.tensor_parallel": ranks}, model=None, arguments=[file], fault=GATE)
    first_pids = pids()
    reload(*folders)
    assert listed(server) == ["base", *folders]

    shutil.rmtree(folders.pop("gone"))
    failed = server.post("/v1/completions", model="gone", prompt="a")
    assert failed.status_code == 500 and "reload" in failed.json()["error"]["message"]
    adapters.assert_served(server, tiny, {None: None, **folders}, PROMPT)

    def through_tgi(**parameters):
        return server.post("/generate", inputs="Once", parameters={"max_new_tokens": 8, **parameters})

    as_openai = server.post("/v1/completions", model="sql", prompt="Once", max_tokens=8, temperature=0).json()
    texts = [through_tgi(adapter_id=name).json()["generated_text"] for name in ("sql", None)]
    assert (as_openai["model"], as_openai["choices"][0]["text"]) == ("sql", texts[0]) and texts[0] != texts[1]

    adapters.make(tiny, folders["sql"], seed=9)
    reload("sql")
    assert listed(server) == ["base", "sql"]
    assert server.post("/v1/completions", model="law", prompt="a").status_code == 404
    assert "law" in through_tgi(adapter_id="law").json()["error"]
    adapters.assert_served(server, tiny, {None: None, "sql": folders["sql"]}, PROMPT)
    assert pids() == first_pids and not server.incidents()

    sampled = {"model": "sql", "temperature": 1, "seed": 7}
    undisturbed = Stream(server, "Once", **sampled).result()
    stream = held_stream(server, "Once", **sampled)
    server.kill_shard(rank=ranks - 1)
    release(server)
    assert stream.result() == undisturbed and undisturbed.usage[1] == 60


@pytest.mark.long
def test_a_real_model_started_as_vllm_would_be(launch, smol, tmp_path):
    folder = adapters.make(smol, tmp_path, spread=0.04, r=16, lora_alpha=96, target_modules="all-linear")
    arguments = [checkpoints.SMOL, "--dtype", "float32", "--enable-lora", "--lora-modules", f"sql={folder}"]
    server = launch(model=None, subcommand="serve", arguments=arguments)
    adapters.assert_served(server, smol, {None: None, "sql": folder}, *oracle.text_prompts(smol, [40]))
