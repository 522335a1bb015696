"""What a new user reads: each command's help, and the answer to a slip on the command line."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from launcher import StartError
from launcher.cli import app
from launcher.cli.options import config_source

COMMANDS = typer.main.get_command(app).commands


def launcher(*arguments, columns=80):
    return CliRunner().invoke(app, arguments, prog_name="launcher", terminal_width=columns)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("columns", [50, 80])
def test_help_names_no_python_type_and_fits_the_terminal(name, columns):
    text = launcher(name, "--help", columns=columns).stdout
    assert not re.search(r"<\w+|\[\[|\{\w+\}|\d{10}", text)
    prose = text.partition("\nExample")[0].splitlines()[1:]
    assert max(map(len, prose)) <= columns
    for parameter in COMMANDS[name].params:
        assert parameter.help, parameter.name
        assert parameter.param_type_name == "argument" or parameter.opts[0] in text


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_it_would_accept(name):
    command = COMMANDS[name]
    assert f"$ {command.examples[0]}\n" in launcher("--help").stdout
    for example in command.examples:
        assert f"\n  {example}\n" in launcher("help", name).stdout
        program, subcommand, *arguments = shlex.split(
            re.split(r" [<>|&]", example.removeprefix("sudo "))[0], comments=True
        )
        assert (program, subcommand) == ("launcher", name)
        command.make_context(name, arguments)  # It raises for an unknown option or a missing argument.


def test_the_commands_are_grouped():
    text = launcher("-h").stdout
    assert re.search(r"Start a server:\n  run .*Use it:\n  chat .*doing:\n  status .*request:\n  reload ", text, re.S)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("run", "serve", "check")])
def test_every_client_takes_the_same_options(name):
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
    assert flags >= {"--url", "--api-key", "--ca-cert"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stauts", "Did you mean 'status'"),
        ("run --modle a/b", "Error: no such option: --modle; did you mean --model?"),
        ("run a/b --prot 9000", "did you mean --port?"),
        ("run a/b --tensor-parallel-size 2", "use --set shards.tensor_parallel=VALUE, or `launcher serve`"),
        ("check --config c.toml", "as in `launcher run config.toml`"),
        ("run a/b --set port", "--set takes section.key=value"),
        ("serve a/b --max-model-length 3", "did you mean --max-model-len?"),
        ("serve config.toml", "use `launcher run config.toml`"),
        ("chat --url 127.0.0.1:1 --address 127.0.0.1:1", "not both"),
        ("chat --address http://127.0.0.1:1", "give a URL to --url"),
        ("generate '' --url 127.0.0.1:1", "the prompt is empty"),
    ],
)
def test_a_slip_gets_advice(arguments, message):
    result = launcher(*shlex.split(arguments))
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("model", ["owner/model", "owner/model-GGUF:Q4_K_M", "file.gguf", "."])
def test_run_takes_a_model_in_place_of_a_config(model):
    assert config_source([model], None, None).load().model.served_name == model


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("gpt2", "there is no config file or model folder gpt2; a Hugging Face id has the form owner/model"),
        ("./models/absent", "there is no config file or model folder ./models/absent"),
        ("https://huggingface.co/owner/model/tree/main", "give the model's id, owner/model$"),
        ("hf.co/owner/model:Q8_0", "give the model's id, owner/model:Q8_0$"),
        ("/models/a/config.json", "give its folder, /models/a$"),
        ("/models/a/model.safetensors", "give its folder, /models/a$"),
        ("configs/absent.toml", "cannot read the config file configs/absent.toml"),
    ],
)
def test_what_is_neither_config_nor_model_is_told_apart(argument, message):
    with pytest.raises(StartError, match=message):
        config_source([argument], None, None).load()


def test_a_command_loads_what_it_needs_only_when_it_runs():
    heavy = "{'grpc', 'google.protobuf', 'rich', 'ssl', 'urllib.request', 'pydantic', 'launcher.supervisor'}"
    script = f"import sys, launcher.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
