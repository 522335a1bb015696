"""Arguments and helpers that several commands share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.config.sources import Override

ConfigPath = Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="A TOML file.", show_default=False)]
Model = Annotated[str | None, typer.Option("--model", metavar="ID_OR_DIR", help="A Hugging Face id, or a folder.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a setting; may be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def overrides(model: str | None, settings: list[str] | None) -> list["Override"]:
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


def http_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/")
