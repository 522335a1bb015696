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
# Every line shows these fields in its own way, and the others as key=value.
_STANDARD_FIELDS = {"timestamp", "level", "event", "process", "replica", "rank", "pid", "worker", "node"}
_TIME_OF_DAY = slice(11, 19)  # It cuts HH:MM:SS out of an ISO timestamp.
_GUTTER = "  │ "
_LABEL_WIDTH = 12
_NARROWEST_PROSE = 40
_OUTPUT_LINES_SHOWN = 10
_BAR_WIDTH = 24
_SHORTEST_TIME_FOR_A_RATE = 0.1


class Activity(NamedTuple):
    """What one progress bar shows."""

    who: str
    phase: str
    seconds: float
    done: int
    total: int  # It is in bytes, as `done` is, and 0 if the phase has no known end.


def who(fields: Mapping[str, Any]) -> str:
    """Names the process that an event is about, such as "replica 0 rank 1" or "router"."""
    parts = [f"{key} {fields[key]}" for key in ("worker", "replica", "rank") if fields.get(key) is not None]
    name = " ".join(parts) or fields["process"]
    node = fields.get("node")
    if node:
        name += f" on {node}"
    return printable(name)


def incident_block(incident: Mapping[str, Any], width: int) -> Text:
    """The body of an incident, for the log and for `launcher status`. Each of its lines starts with a newline."""
    cause = incident["cause"]
    if incident["phase"]:  # The launcher itself has none.
        cause += f", in phase {incident['phase']}"
    if incident["pid"]:
        cause += f", pid {incident['pid']}"
    prose_width = max(_NARROWEST_PROSE, width - len(_GUTTER) - _LABEL_WIDTH - 1)
    sections = {
        "cause": _verbatim([cause]),
        "evidence": _wrapped(incident["evidence"], prose_width),
        "stack": _verbatim(incident["stack"].splitlines()),
        "last output": _verbatim(incident["log_tail"][-_OUTPUT_LINES_SHOWN:]),
        "advice": _wrapped([incident["advice"]], prose_width),
        "action": _wrapped([incident["action"]], prose_width),
    }
    block = Text()
    for label, lines in sections.items():
        for index, line in enumerate(lines):
            heading = label if index == 0 else ""
            block.append(f"\n{_GUTTER}", "red")
            block.append(heading.ljust(_LABEL_WIDTH), "bold")
            block.append(line)
    return block


def _verbatim(lines: Sequence[str]) -> list[str]:
    return [printable(line) for line in lines if line]


def _wrapped(lines: Sequence[str], width: int) -> list[str]:
    """Paths, flags and keys stay whole, so that they can be copied."""
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return [part for line in _verbatim(lines) for part in wrapper.wrap(line)]


class Screen(AbstractContextManager["Screen"]):
    """A log that scrolls, with progress bars below it."""

    def __init__(self, file: IO[str]) -> None:
        self._console = Console(file=file, soft_wrap=True, highlight=False)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def write(self, event: Mapping[str, Any]) -> None:
        # A child's output may be the same word as one of these events, but it lacks their fields.
        if event["event"] == "incident" and "summary" in event:
            body = _incident(event, self._console.width)
        elif event["event"] == "ready" and "example" in event:
            body = _ready_banner(event)
        else:
            body = _message_and_fields(event)
        self._console.print(_prefix(event) + body)

    def show(self, activities: Sequence[Activity]) -> None:
        table = Table.grid(padding=(0, 2))
        for activity in activities:
            bar = ProgressBar(total=activity.total or None, completed=activity.done, width=_BAR_WIDTH)
            table.add_row(Text(activity.who, "cyan"), activity.phase, bar, _amount(activity))
        self._live.update(table, refresh=self._live.is_started)
        if activities:
            self._live.start(refresh=True)
        else:
            self._live.stop()


def _prefix(event: Mapping[str, Any]) -> Text:
    return Text.assemble(
        (event["timestamp"][_TIME_OF_DAY], "dim"),
        (f" {event['level']:7} ", _COLOURS[event["level"]]),
        (f"[{who(event)}] ", "cyan"),
    )


def _incident(event: Mapping[str, Any], width: int) -> Text:
    summary = event["summary"].removeprefix(f"{who(event)} ")  # The line's prefix already names the process.
    return Text.assemble((printable(summary), "bold"), incident_block(event, width))


def _ready_banner(event: Mapping[str, Any]) -> Text:
    return Text.assemble(
        (f"ready in {event['seconds']} s, serving {printable(event['model'])}\n\n", "bold"),
        f"  Status page  {event['status_page']}\n",
        f"  HTTP API     {event['http']}\n",
        f"  gRPC API     {event['grpc']}\n\n",
        f"  {printable(event['example'])}\n",
    )


def _message_and_fields(event: Mapping[str, Any]) -> Text:
    text = Text(printable(event["event"]))
    for key, value in event.items():
        if key not in _STANDARD_FIELDS and value is not None:
            text.append(f" {key}=", "dim")
            text.append(printable(str(value)))
    return text


def _amount(activity: Activity) -> str:
    if not activity.total:
        return f"{activity.seconds:.1f} s"
    rate = activity.done / max(activity.seconds, _SHORTEST_TIME_FOR_A_RATE)
    return f"{size(activity.done)} of {size(activity.total)}, {size(rate)}/s"
