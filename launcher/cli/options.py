"""The arguments that several commands share, what they come to, and how a command fails."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, NoReturn

import typer

from launcher.cli import tgi
from launcher.cli.usage import UsageError
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.config import Config
    from launcher.config.sources import Override
    from launcher.history.location import LooseSettings

# A model that is named by itself gets what the shipped config has.
WITHOUT_A_CONFIG: list["Override"] = [("model.reasoning", "separate", ""), ("model.sampling", "model", "")]
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w./-]+)?")
_HUB_PAGE = re.compile(rf"(https?://)?(huggingface|hf)\.co/(?P<id>{_HUB_ID.pattern})")
_WEIGHTS_SUFFIXES = (".safetensors", ".bin")

# With this, TGI's and vLLM's flags arrive among the arguments.
TAKES_PEERS_FLAGS = {"ignore_unknown_options": True}
Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="CONFIG_OR_MODEL", help="A TOML file, or a model: a Hugging Face id, folder or .gguf file."),
]
Model = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Use this model in place of the config's.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a setting; may be repeated.")
]
DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option("--url", metavar="URL", envvar="LAUNCHER_URL", help="The server's HTTP address.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None,
    typer.Option(
        metavar="KEY",
        envvar="LAUNCHER_API_KEY",
        help="The server's API key. Prefer the variable, since other users can see arguments.",
    ),
]
CaCert = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, metavar="FILE", help="Use TLS, and trust this certificate.")
]


class ConfigSource(NamedTuple):
    load: Callable[[], "Config"]  # Each call reads the file afresh, as a reload needs.
    loosely: Callable[[], "LooseSettings"]  # It finds the history even where `load` fails.
    remarks: list[str]  # These are about the command line.


def config_source(arguments: list[str] | None, model: str | None, settings: list[str] | None) -> ConfigSource:
    flags = tgi.from_flags(arguments or [])
    if len(flags.positional) > 1:
        raise UsageError(f"give one config file or model, not {len(flags.positional)} arguments")
    path = Path(flags.positional[0]) if flags.positional else None
    overrides = [*flags.overrides, *map(parse_setting, settings or [])]
    if model is not None:
        overrides.append(("model.id", model, "--model"))

    fallbacks = tgi.from_environment(os.environ, flags)
    has_model = any(name == "model.id" for name, _, _ in overrides)
    if path and not has_model and _names_a_model(flags.positional[0]):
        overrides.append(("model.id", flags.positional[0], "the argument"))
        fallbacks += WITHOUT_A_CONFIG
        path = None
    source = make_source(path, overrides, fallbacks, flags.notes)
    mistake = path and _neither_config_nor_model(flags.positional[0])
    return source._replace(load=partial(_refuse, mistake)) if mistake else source


def make_source(
    path: Path | None, overrides: list["Override"], fallbacks: list["Override"], notes: list[str]
) -> ConfigSource:
    from launcher.config import load_config
    from launcher.history.location import LooseSettings

    remarks = list(notes)
    if any(name == "server.api_key" for name, _, _ in overrides):
        remarks.append("other users can read an API key in the arguments; prefer server.api_key_file")
    for name, _, variable in fallbacks:
        if name == "server.api_key":
            del os.environ[variable]  # Otherwise every child would inherit the key.
    load = partial(load_config, path, overrides, fallbacks=fallbacks)
    return ConfigSource(load, partial(LooseSettings, path, overrides, fallbacks), remarks)


def _names_a_model(argument: str) -> bool:
    path = os.path.expanduser(argument)
    if os.path.isdir(path) or os.path.isdir(path.rpartition(":")[0]) or argument.lower().endswith(".gguf"):
        return True
    return not os.path.lexists(path) and not argument.endswith(".toml") and bool(_HUB_ID.fullmatch(argument))


def _neither_config_nor_model(argument: str) -> str | None:
    """Says what to give in place of an argument that was meant as a model, but is none."""
    path = Path(os.path.expanduser(argument))
    if page := _HUB_PAGE.match(argument):
        return f"{argument} is a web address; give the model's id, {page['id']}"
    if path.name == "config.json" or path.suffix in _WEIGHTS_SUFFIXES:
        return f"{argument} is only a part of a model; give its folder, {path.parent}"
    if os.path.lexists(path) or path.suffix == ".toml":
        return None
    return f"there is no config file or model folder {argument}; a Hugging Face id has the form owner/model"


def _refuse(problem: str) -> NoReturn:
    from launcher.errors import StartError

    raise StartError(problem)


def parse_setting(setting: str) -> "Override":
    name, equals, value = setting.partition("=")
    name = name.strip()
    if not equals or "." not in name:
        raise UsageError(f"--set takes section.key=value, as in server.http_port=9000, and not {name!r}")
    return name, _unquoted(value.strip()), "--set"


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] in "\"'" and value[-1] == value[0]
    return value[1:-1] if is_quoted else value


def source_of(context: typer.Context, option: str) -> str:
    """It is COMMANDLINE, ENVIRONMENT or DEFAULT."""
    source = context.get_parameter_source(option)
    assert source
    return source.name


def print_note(text: str) -> None:
    """For a person only, so that a script gets nothing but results and errors."""
    if sys.stderr.isatty():
        typer.secho(printable(text), err=True, dim=True)


def print_error(message: object) -> None:
    print(f"error: {printable(str(message))}", file=sys.stderr)


def fail(message: object, exit_code: int) -> NoReturn:
    print_error(message)
    raise typer.Exit(exit_code)
