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
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.config import Config
    from launcher.config.sources import Override
    from launcher.history.location import LooseSettings

# A model that is named by itself gets what the shipped config has.
WITHOUT_A_CONFIG: list["Override"] = [("model.reasoning", "separate", ""), ("model.sampling", "model", "")]
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w./-]+)?")

# With this, TGI's and vLLM's flags arrive among the arguments.
TAKES_PEERS_FLAGS = {"ignore_unknown_options": True}
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[CONFIG]", help="A TOML file, or else a model.", show_default=False)
]
Model = Annotated[str | None, typer.Option("--model", metavar="ID_OR_DIR", help="A hub id, folder or .gguf file.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a setting; may be repeated.")
]
DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option("--url", metavar="URL", help="The server's HTTP address.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="LAUNCHER_API_KEY", help="Prefer the variable: other users can see arguments.")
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
        raise typer.BadParameter(f"give one config file, not {len(flags.positional)} arguments")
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
    return make_source(path, overrides, fallbacks, flags.notes)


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


def parse_setting(setting: str) -> "Override":
    name, equals, value = setting.partition("=")
    name = name.strip()
    if not equals or "." not in name:
        raise typer.BadParameter(f"{name!r} should look like section.key=value", param_hint="--set")
    return name, _unquoted(value.strip()), "--set"


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] in "\"'" and value[-1] == value[0]
    return value[1:-1] if is_quoted else value


def http_url(url: str, scheme: str = "http") -> str:
    """Completes an address that may lack its scheme. The result does not end in a slash."""
    if "://" not in url:
        url = f"{scheme}://{url}"
    return url.rstrip("/")


def print_error(message: object) -> None:
    print(f"error: {printable(str(message))}", file=sys.stderr)


def fail(message: object, exit_code: int) -> NoReturn:
    print_error(message)
    raise typer.Exit(exit_code)
