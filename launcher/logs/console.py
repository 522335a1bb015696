"""The log as people read it: lines, a block for each incident, the ready banner and progress bars."""

import textwrap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from launcher.wording import printable, size

_COLOURS = {"debug": "dim", "info": "green", "warning": "yellow", "error": "bold red", "critical": "bold red"}
_IN_PREFIX = {"timestamp", "level", "event", "process", "replica", "rank", "pid", "worker", "node"}
_LABEL = 12


class Activity(NamedTuple):
    who: str
    phase: str
    seconds: float
    done: int
    total: int


def who(fields: Mapping[str, Any]) -> str:
    names = [f"{key} {fields[key]}" for key in ("worker", "replica", "rank") if fields.get(key) is not None]
    return printable(" ".join(names or [fields["process"]]) + (f" on {fields['node']}" if fields.get("node") else ""))


def incident_block(incident: Mapping[str, Any], width: int) -> Text:
    """The body of an incident, for the log and for `launcher status`."""
    rows = {
        "cause": [
            f"{incident['cause']}, in phase {incident['phase']}"
            + (f", pid {incident['pid']}" if incident["pid"] else "")
        ],
        "evidence": incident["evidence"],
        "stack": incident["stack"].splitlines(),
        "last output": incident["log_tail"][-10:],
        "advice": [incident["advice"]],
        "action": [incident["action"]],
    }
    block = Text()
    for label, lines in rows.items():
        lines = [printable(line) for line in lines if line]
        if label in ("evidence", "advice", "action"):
            room = max(40, width - _LABEL - 5)
            lines = [
                part
                for line in lines
                for part in textwrap.wrap(line, room, break_long_words=False, break_on_hyphens=False)
            ]
        for index, line in enumerate(lines):
            block.append("\n  │ ", "red").append(f"{'' if index else label:{_LABEL}}", "bold").append(line)
    return block


class Screen(AbstractContextManager["Screen"]):
    def __init__(self, file: IO[str]) -> None:
        self._console = Console(file=file, soft_wrap=True, highlight=False)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def write(self, event: Mapping[str, Any]) -> None:
        line = Text.assemble(
            (event["timestamp"][11:19], "dim"),
            (f" {event['level']:7} ", _COLOURS[event["level"]]),
            (f"[{who(event)}] ", "cyan"),
        )
        if event["event"] == "incident" and "summary" in event:
            line.append(printable(event["summary"].removeprefix(f"{who(event)} ")), "bold").append(
                incident_block(event, self._console.width)
            )
        elif event["event"] == "ready" and "example" in event:
            line.append(f"ready in {event['seconds']} s, serving {printable(event['model'])}\n\n", "bold")
            line.append(f"  HTTP  {event['http']}\n  gRPC  {event['grpc']}\n\n  {printable(event['example'])}\n")
        else:
            line.append(printable(event["event"]))
            for key, value in event.items():
                if key not in _IN_PREFIX and value is not None:
                    line.append(f" {key}=", "dim").append(printable(str(value)))
        self._console.print(line)

    def show(self, activities: Sequence[Activity]) -> None:
        table = Table.grid(padding=(0, 2))
        for each in activities:
            amount = f"{each.seconds:.1f} s"
            if each.total:
                amount = f"{size(each.done)} of {size(each.total)}, {size(each.done / max(each.seconds, 0.1))}/s"
            bar = ProgressBar(total=each.total or None, completed=each.done, width=24)
            table.add_row(Text(each.who, "cyan"), each.phase, bar, amount)
        self._live.update(table, refresh=self._live.is_started)
        if activities:
            self._live.start(refresh=True)
        else:
            self._live.stop()
