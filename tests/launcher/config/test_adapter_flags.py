"""vLLM's and TGI's ways to name adapters."""

import json

import pytest
import typer

from launcher.cli import tgi, vllm
from launcher.config import load_config


def adapters_of(overrides):
    return load_config(None, [("model.id", "org/base", "test"), *overrides], {}).model.adapters


def test_vllm(tmp_path):
    as_json = json.dumps({"name": "b", "path": str(tmp_path / "x=y"), "base_model_name": "org/base"})
    arguments = ["org/base", "--enable-lora", "--lora-modules", "a=org/a", as_json, "--max-lora-rank", "64"]
    overrides, notes = vllm.from_flags([*arguments, "--lora_modules", f"c={tmp_path}"])
    assert adapters_of(overrides) == {"a": "org/a", "b": str(tmp_path / "x=y"), "c": str(tmp_path)}
    assert sorted(note.split()[0] for note in notes) == ["--enable-lora", "--max-lora-rank"]


@pytest.mark.parametrize("modules", [["org/a"], ["=a"], ['{"name": "a"}'], ['{"name": [], "path": 1}'], ["a=b", "a=c"]])
def test_vllm_with_a_wrong_module(modules):
    with pytest.raises(typer.BadParameter, match="--lora-modules"):
        vllm.from_flags(["org/base", "--lora-modules", *modules])


def test_tgi(tmp_path):
    listed = f"org/a, org/b@v2,c={tmp_path}"
    expected = {"org/a": "org/a", "org/b": "org/b@v2", "c": str(tmp_path)}
    assert adapters_of(tgi.from_flags(["--lora-adapters", listed]).overrides) == expected
    environment = {"MODEL_ID": "org/base", "LORA_ADAPTERS": listed}
    assert adapters_of(tgi.from_environment(environment, tgi.from_flags([]))) == expected
    with pytest.raises(typer.BadParameter, match="two adapters named 'org/a'"):
        tgi.from_flags(["--lora-adapters", "org/a,org/a@v2"])
