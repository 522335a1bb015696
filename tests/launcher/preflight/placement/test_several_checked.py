"""The whole of preflight with several models, and how `launcher check` shows its result."""

import json
import shutil
import subprocess
import sys

import pytest

from launcher.cli import check_report
from launcher.config import Config
from launcher.preflight.main import check
from launcher.preflight.model.inspect import ModelInspector
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Setup
from tests.support.hardware import LLAMA_1B, LLAMA_8B, machine
from tests.support.local import preflight_of
from tests.support.pooling import tiny as tiny_pooling

WORKER = {"name": "speech", "command": ["true"], "url": "http://127.0.0.1:9", "serves": ["whisper"]}


def config_of(workers=(), **folders):
    tables = [{"id": str(folder), "served_name": name} for name, folder in folders.items()]
    return Config.model_validate({"model": tables, "worker": list(workers)})


def imagined(tmp_path, name, shape):
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.json").write_text(json.dumps(shape))
    return tmp_path / name


def outcomes(result):
    return {each.name: (each.HasField("plan"), each.exit_code) for each in result.models}


def test_a_models_problem_is_its_own(tiny, tmp_path):
    result = preflight_of(config_of(empty=tmp_path, good=tiny))
    assert (list(result.problems), result.exit_code) == ([], 0)
    assert outcomes(result) == {"empty": (False, 78), "good": (True, 0)}

    beside_a_worker = preflight_of(config_of([WORKER], empty=tmp_path))
    assert (list(beside_a_worker.problems), outcomes(beside_a_worker)) == ([], {"empty": (False, 78)})
    assert preflight_of(config_of(empty=tmp_path)).problems == result.models[0].problems


def test_an_exception_in_one_models_check_is_its_problem_unless_it_is_alone(tiny, tmp_path, monkeypatch):
    inspect = ModelInspector.inspect

    def fail_for_one(self, *arguments, **options):
        inspected = inspect(self, *arguments, **options)
        return {"good": inspected}[inspected.plan.name]

    monkeypatch.setattr(ModelInspector, "inspect", fail_for_one)
    result = preflight_of(config_of(odd=tiny, good=tiny))
    assert outcomes(result) == {"odd": (False, 75), "good": (True, 0)}
    assert result.models[0].problems == ["it could not be checked: KeyError: 'odd'"]
    with pytest.raises(KeyError):
        preflight_of(config_of(odd=tiny))


def test_the_supervisor_learns_which_model_is_being_checked_and_can_have_it_left_out(tiny, tmp_path):
    setup = Setup(
        config_json=config_of(a=tiny, b=tiny).model_dump_json(),
        tokenizer_files=[str(tmp_path / name) for name in "ab"],
        hardware_json='{"gpus": []}',
        hopeless_models={"a": "its check was killed"},
    )
    reports = []
    result = check(setup, Progress(), reports.append)
    assert [(each.WhichOneof("kind"), each.inspecting) for each in reports] == [
        ("inspecting", name) for name in ("a", "", "b", "")
    ]
    assert outcomes(result) == {"a": (False, 75), "b": (True, 0)}
    assert result.models[0].problems == ["its check was killed"]
    assert [each.name for each in tmp_path.iterdir()] == ["b"]


def test_a_workers_card_stays_its_own_but_workers_may_share_it(tmp_path):
    small = imagined(tmp_path, "small", LLAMA_1B)
    on_demand = [WORKER | {"name": name, "serves": [name], "gpus": [0], "load": "demand"} for name in ("x", "y")]
    result = preflight_of(config_of(on_demand, a=small, b=small), machine("L4", "L4"))
    assert [each.plan.replicas[0].devices for each in result.models] == [["GPU-1"], ["GPU-1"]]
    assert [result.worker_gpus[name].devices for name in "xy"] == [["GPU-0"], ["GPU-0"]]


def test_a_reload_keeps_a_plan_only_while_the_weights_are_the_same(tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    old_config = config_of(a=copy, b=tiny)
    running = preflight_of(old_config, {"gpus": [], "host_memory_available": 1 << 30})
    reload = {"running": running, "running_config_json": old_config.model_dump_json(), "loaded_models": ["a", "b"]}
    with (copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\x01\x02")

    more_cores = {"gpus": [], "host_memory_available": 2 << 30, "cpu_cores": 77}
    a, b, c = preflight_of(config_of(a=copy, b=tiny, c=tiny), more_cores, **reload).models
    assert (a.plan.threads, c.plan.threads) == (77, 77)
    assert (b.plan.threads, b.plan.replicas) == (running.models[1].plan.threads, running.models[1].plan.replicas)


@pytest.mark.parametrize("hardware", [None, machine("L4")], ids=["cpu", "gpu"])
def test_an_embedder_and_a_reranker_are_placed_beside_a_chat_model(tiny, tmp_path, hardware):
    embedder = tiny_pooling.embedder(tmp_path / "embed", "bert")
    config = config_of(chat=tiny, embed=embedder, rank=tiny_pooling.classifier(tmp_path / "rank", "bert"))
    report = check_report.as_dict(preflight_of(config, hardware), config)
    assert [each["task"] for each in report["models"]] == ["generate", "embed", "rerank"]
    (device,) = report["devices"]
    assert [claim["model"] for claim in device["claims"]] == ["chat", "embed", "rank"]
    assert "task         rerank\nload         at the start\n" in check_report.as_text(report)


def test_an_encoder_claims_room_for_its_steps_and_none_for_logits(tiny, tmp_path):
    def beside_weights(vocabulary, step_tokens):
        folder = tiny_pooling.embedder(tmp_path / f"{vocabulary}-{step_tokens}", "bert", vocab_size=vocabulary)
        tables = [{"id": str(folder), "shards": {"max_step_tokens": step_tokens}}, {"id": str(tiny)}]
        (replica,) = preflight_of(Config.model_validate({"model": tables})).models[0].plan.replicas
        return replica.claim_bytes - replica.weight_bytes

    assert beside_weights(5000, 1000) == beside_weights(50_000, 1000) < beside_weights(5000, 4000)


def test_the_report_of_one_plain_model_has_no_placement(tiny):
    config = config_of(a=tiny)
    report = check_report.as_dict(preflight_of(config), config)
    assert list(report) == ["ok", "problems", "hardware", "plan", "worker_gpus"]


def test_check_shows_the_whole_placement_and_fails_if_any_model_has_a_problem(tmp_path):
    imagined(tmp_path, "8b", LLAMA_8B)
    (tmp_path / "machine.json").write_text(json.dumps(machine("L4", "L4")))
    (tmp_path / "config.toml").write_text(
        """
        [[model]]
        id = "./8b"
        served_name = "chat"
        [[model]]
        id = "./8b"
        served_name = "code"
        load = "demand"
        idle_timeout = "10m"
        [[model]]
        id = "./8b"
        served_name = "math"
        load = "demand"
        [[model]]
        id = "./missing"
        served_name = "lost"
        """
    )
    command = [sys.executable, "-m", "launcher", "check", "config.toml", "--hardware", "machine.json", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    chat, code, _, lost = report["models"]
    assert (done.returncode, report["ok"], report["would_start"]) == (78, False, True)
    assert report["plan"] == chat["plan"]
    assert (code["task"], code["load"], code["takes_turns_with"]) == ("generate", "demand", ["math"])
    assert (lost["plan"], report["problems"]) == (None, [f"model lost: {lost['problems'][0]}"])
    assert [[claim["model"] for claim in each["claims"]] for each in report["devices"]] == [["chat"], ["code", "math"]]

    text = check_report.as_text(report)
    assert "load         on demand, until idle for 600 s; it takes turns with math\n" in text
    assert "device       GPU-0, with 22.0 GB for models\n  holds      chat: 22.0 GB\n" in text
    assert text.endswith("\n\nThis server would start without lost.")
