"""Arguments and helpers that several commands share."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from launcher.cli import tgi
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.config import Config
    from launcher.config.sources import Override

# With this, TGI's flags arrive among the arguments.
TAKES_TGI_FLAGS = {"ignore_unknown_options": True}
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[CONFIG]", help="A TOML file.", show_default=False)]
Model = Annotated[str | None, typer.Option("--model", metavar="ID_OR_DIR", help="A Hugging Face id, or a folder.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a setting; may be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="LAUNCHER_API_KEY", help="Prefer the variable: other users can see arguments.")
]
CaCert = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, metavar="FILE", help="Use TLS, and trust this certificate.")
]


def config_source(
    arguments: list[str] | None, model: str | None, settings: list[str] | None
) -> tuple[Callable[[], "Config"], list[str]]:
    """A function that reads the config afresh, and remarks on the command line."""
    from launcher.config import load_config

    flags = tgi.from_flags(arguments or [])
    if len(flags.positional) > 1:
        raise typer.BadParameter(f"give one config file, not {len(flags.positional)} arguments")
    given = [*flags.overrides, *_overrides(model, settings)]
    if any(name == "server.api_key" for name, _, _ in given):
        flags.notes.append("other users can read an API key in the arguments; prefer server.api_key_file")
    path = Path(flags.positional[0]) if flags.positional else None
    fallbacks = tgi.from_environment(os.environ, flags)
    for name, _, variable in fallbacks:
        if name == "server.api_key":
            del os.environ[variable]  # or every child would inherit it
    return partial(load_config, path, given, fallbacks=fallbacks), flags.notes


def _overrides(model: str | None, settings: list[str] | None) -> list["Override"]:
    found: list[Override] = []
    for setting in settings or []:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not equals or "." not in name:
            raise typer.BadParameter(f"{name!r} should look like section.key=value", param_hint="--set")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        found.append((name, value[1:-1] if quoted else value, "--set"))
    return [*found, *([("model.id", model, "--model")] if model is not None else [])]


def fail(message: object, exit_code: int) -> NoReturn:
    print(f"error: {printable(str(message))}", file=sys.stderr)
    raise typer.Exit(exit_code)


def http_url(url: str, scheme: str = "http") -> str:
    return (url if "://" in url else f"{scheme}://{url}").rstrip("/")
