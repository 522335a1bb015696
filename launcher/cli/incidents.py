"""`launcher incidents`."""

import json
import os
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from launcher.cli.options import ApiKey, AsJson, CaCert, Settings, config_source, fail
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
    source: Annotated[
        str | None, typer.Argument(metavar="CONFIG", help="The server's TOML file, or else its state folder.")
    ] = None,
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

    Examples:
      launcher incidents config.toml --limit 5
      sudo launcher incidents /var/lib/shardkeeper --json
      launcher incidents --url http://127.0.0.1:8000
    """
    try:
        if url:
            found = from_server(ServerHttp.at(url, api_key, ca_cert))
        else:
            found = from_folder(_settings_in(source, settings or []))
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

    outcome: Future[Found] = Future()
    # Not an executor: its thread would be waited for at exit, and a mount can hang.
    threading.Thread(target=_read, args=[settings.state_dir, outcome], daemon=True).start()
    try:
        found = outcome.result(_WAIT_FOR_THE_DISK)
    except NoFolder as error:
        raise Unreadable(f"no history is kept: {error}") from None
    except TimeoutError:
        folder = settings.state_dir or "the state folder"
        raise Unreadable(f"{folder} has not answered for {_WAIT_FOR_THE_DISK} s; is its mount hung?") from None
    except OSError as error:
        advice = "; run this as the server's user, or use --url" if isinstance(error, PermissionError) else ""
        raise Unreadable(f"cannot read {error.filename}: {error.strerror}{advice}") from None
    if settings.file_error:
        found.remarks.insert(0, f"{settings.file_error}; so any supervisor.state_dir in that file was not used")
    return found


def _read(state_dir: str | None, outcome: Future[Found]) -> None:
    from launcher.history.location import locate
    from launcher.history.reader import read_history
    from launcher.history.store import Store

    try:
        store = Store(locate(state_dir).folder)
        stored = [json.loads(entry.json) for entry in read_history(store)]
        outcome.set_result(Found(stored, f"in {store.folder}", store.remarks))
    except Exception as error:
        outcome.set_exception(error)


def _settings_in(source: str | None, overrides: list[str]) -> "LooseSettings":
    """A file that does not parse still has a history: that of the starts that it has failed."""
    if source and os.path.isdir(source) and not os.path.exists(Path(source, "config.json")):
        folder = Path(source).absolute()
        state_dir = folder.parent if folder.name == "history" and not (folder / "history").exists() else folder
        overrides = [f"supervisor.state_dir={state_dir}", *overrides]
    settings = config_source([source] if source else [], None, overrides).loosely()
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
        text += "\nFor a server that keeps them elsewhere, give its config, its state folder or --url."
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
        on_one_line = {
            "cause": _one_line(incident["cause"]),
            "phase": _one_line(incident["phase"]),
            "log_tail": [_one_line(line) for line in incident["log_tail"]],
        }
        console.print(heading + incident_block(incident | on_one_line, console.width), end="\n\n")


def _describe_run(run: dict[str, Any]) -> str:
    text = f"launcher pid {run['pid']} on {run['host']}, started {run['started']}"
    if run["http_port"]:
        text += f", port {run['http_port']}"
    if run["models"]:
        text += f": {', '.join(run['models'])}"
    return text


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
