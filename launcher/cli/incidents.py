"""`launcher incidents`."""

import json
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from launcher.cli.options import ApiKey, Arguments, AsJson, CaCert, Settings, config_source, fail
from launcher.cli.server_http import Refused, ServerHttp, Unreachable
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.history.location import LooseSettings

_WAIT_FOR_THE_DISK = 10


class Unreadable(Exception):
    """The history's folder cannot be read. The message says why."""


class Found(NamedTuple):
    incidents: list[dict[str, Any]]
    where: str
    remarks: list[str]


def incidents(
    arguments: Arguments = None,
    as_json: AsJson = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show only the newest N.")] = None,
    settings: Settings = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Ask the server at this address, and read no folder.")
    ] = None,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Show the crashes, hangs and failed starts of this and earlier runs, oldest first.

    It reads the folder that the config's supervisor.state_dir names, so no server has to run.

    Example: launcher incidents config.toml --limit 5
    """
    try:
        if url:
            found = from_server(ServerHttp.at(url, api_key, ca_cert))
        else:
            found = from_folder(_existing(config_source(arguments, None, settings).loosely()))
    except (Unreachable, Refused) as error:
        fail(error, os.EX_TEMPFAIL)
    except Unreadable as error:
        fail(error, os.EX_IOERR)
    shown = found.incidents[-limit:] if limit else found.incidents
    if as_json:
        print(json.dumps(shown, indent=2))
    else:
        _show(shown)
    sys.stdout.flush()
    for remark in found.remarks:
        print(printable(f"warning: {remark}"), file=sys.stderr)
    print(printable(_count(found, len(shown), is_of_folder=not url)), file=sys.stderr if as_json else sys.stdout)


def from_server(server: ServerHttp) -> Found:
    from launcher.history.format import Damaged, complete_incident

    answer = server.get("/incidents")
    try:
        if not isinstance(answer, list):
            raise Damaged
        return Found([complete_incident(each) for each in answer], f"at {server.url}", [])
    except Damaged:
        raise Unreachable(f"the answer from {server.url} is not shardkeeper's; is --url its HTTP address?") from None


def from_folder(settings: "LooseSettings") -> Found:
    from launcher.history.location import NoFolder
    from launcher.history.reader import Reader, in_background

    try:
        location, entries, remarks = in_background(Reader(settings.state_dir).read).result(_WAIT_FOR_THE_DISK)
    except NoFolder as error:
        raise Unreadable(f"no history is kept: {error}") from None
    except TimeoutError:
        folder = settings.state_dir or "the state folder"
        raise Unreadable(f"{folder} has not answered for {_WAIT_FOR_THE_DISK} s; is its mount hung?") from None
    except OSError as error:
        advice = "; run this as the server's user, or use --url" if isinstance(error, PermissionError) else ""
        raise Unreadable(f"cannot read {error.filename}: {error.strerror}{advice}") from None
    if settings.file_error:
        remarks.insert(0, f"{settings.file_error}; so any supervisor.state_dir in that file was not used")
    return Found([json.loads(entry.json) for entry in entries], f"in {location.folder}", remarks)


def _existing(settings: "LooseSettings") -> "LooseSettings":
    """A file that does not parse still has a history: that of the starts that it has failed."""
    if settings.file_error and not os.access(settings.path or "", os.R_OK):
        fail(settings.file_error, os.EX_CONFIG)
    return settings


def _count(found: Found, shown: int, *, is_of_folder: bool) -> str:
    total = len(found.incidents)
    if total:
        part = f"the newest {shown} of " if shown < total else ""
        return f"{part}{total:,} incident{'s' if total > 1 else ''} {found.where}"
    text = f"no incidents {found.where}"
    if is_of_folder:
        text += "\nFor a server that keeps them elsewhere, give its config, --set supervisor.state_dir=FOLDER or --url."
    return text


def _show(shown: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.text import Text

    from launcher.logs.console import incident_block

    console = Console(highlight=False, soft_wrap=True)
    previous_run = None
    for incident in shown:
        run = incident.get("run")
        if run and run != previous_run:
            console.print(Text(_one_line(_describe_run(run)), "cyan"), end="\n\n")
            previous_run = run
        first_line, *more = printable(incident["summary"]).split("\n")
        summary = "\n  ".join([first_line, *more])  # no line of it can then pass for an incident of its own
        heading = Text.assemble((_one_line(incident["time"]), "dim"), "  ", (summary, "bold"))
        console.print(heading + incident_block(incident, console.width), end="\n\n")


def _describe_run(run: dict[str, Any]) -> str:
    text = f"launcher pid {run['pid']} on {run['host']}, started {run['started']}"
    if run["http_port"]:
        text += f", port {run['http_port']}"
    if run["models"]:
        text += f": {', '.join(run['models'])}"
    return text


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
