"""`launcher status`."""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import ApiKey, AsJson, CaCert, fail, http_url
from launcher.proxies import open_url
from launcher.wording import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_STATE_STYLES = {"ready": "bold green", "failed": "bold red"}
_INCIDENTS_SHOWN = 5


class _Unreachable(Exception):
    pass


def status(
    url: Annotated[str, typer.Option(help="The server's HTTP address.")] = "http://127.0.0.1:8000",
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Show replicas, shards, phases and recent incidents."""
    from rich.console import Console

    console = Console(highlight=False)
    fetch = partial(_fetch, http_url(url, "https" if ca_cert else "http"), api_key, ca_cert)
    if watch:
        _watch(fetch, as_json=as_json)
    try:
        report = fetch()
    except _Unreachable as error:
        fail(error, os.EX_TEMPFAIL)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console.print(_render(report, console.width, in_full=True))


def _watch(fetch: Callable[[], dict[str, Any]], *, as_json: bool) -> None:
    from rich.live import Live
    from rich.text import Text

    try:
        with Live(auto_refresh=False, redirect_stdout=False) as live:
            while True:
                try:
                    report = fetch()
                except _Unreachable as error:
                    report = {"error": str(error)}
                if as_json:
                    print(json.dumps(report), flush=True)
                else:
                    failed = "error" in report
                    view = (
                        Text(printable(report["error"]), "red")
                        if failed
                        else _render(report, live.console.width, in_full=False)
                    )
                    live.update(view, refresh=True) if live.console.is_terminal else live.console.print(view)
                time.sleep(1)
    except KeyboardInterrupt:
        raise typer.Exit from None


def _fetch(url: str, api_key: str | None, ca_cert: Path | None) -> dict[str, Any]:
    import http.client
    import ssl
    import urllib.request

    try:
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        request = urllib.request.Request(f"{url.removesuffix('/status')}/status", headers=headers)
        trusted = ssl.create_default_context(cafile=ca_cert) if ca_cert else None
        with open_url(request, 10, trusted) as response:
            report = json.load(response)
        if not isinstance(report, dict) or "launcher_pid" not in report:
            raise ValueError("the answer is not shardkeeper's")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "code", None) == 401:
            raise _Unreachable(f"{url} needs its API key; set LAUNCHER_API_KEY") from None
        reason = getattr(error, "reason", error)
        raise _Unreachable(
            f"no status from {url} ({reason}); is the server running, and is --url its HTTP address?"
        ) from None
    return report


def _render(report: dict[str, Any], width: int, *, in_full: bool) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    from launcher.logs.console import incident_block

    def line(text: str, style: str = "") -> Text:
        return Text(printable(text), style)

    heading = line(report["state"], _STATE_STYLES.get(report["state"], "bold yellow"))
    pids = f"launcher pid {report['launcher_pid']}, router pid {report['router_pid']}"
    parts: list[RenderableType] = [Text.assemble(heading, line(f"  {report['model'] or 'workers'}  ({pids})"))]
    parts += [line(report["detail"])] if report["detail"] else []

    table = Table(
        "replica", "state", "restarts", "rank", "pid", "device", "phase", "back end", box=None, pad_edge=False
    )
    several_nodes = len({each["node"] for each in report["replicas"]}) > 1
    groups = [
        (
            (f"{each['id']} {each['node'] * several_nodes}".strip(), each["state"], each["restarts"]),
            each["shards"] or [{}],
        )
        for each in report["replicas"]
    ]
    for group, shards in [*groups, (("spare", "", ""), report["spares"])]:
        for shard in shards:
            phase = shard.get("phase", "") + (f" {shard['progress']:.0%}" if shard.get("progress") else "")
            backend = (shard.get("attention") == "cpu" and f"cpu ({shard['cpu_isa']})") or shard.get("attention")
            cells = (*group, shard.get("rank"), shard.get("pid"), shard.get("device"), phase, backend)
            table.add_row(*(line("" if cell is None else str(cell)) for cell in cells))
    workers = Table("worker", "state", "restarts", "pid", box=None, pad_edge=False)
    for each in report["workers"]:
        workers.add_row(
            *(line(str(cell)) for cell in (each["name"], each["state"], each["restarts"], each["pid"] or ""))
        )
    parts += [part for shown in (table, workers) if shown.row_count for part in ("", shown)]
    if reload := report["reload"]:
        parts.append(line(f"\nreload {reload['state']}: {reload['detail']}".removesuffix(": ")))
    for remedy in report["remedies"]:
        parts.append(line(f"\nremedy: {remedy['setting']} = {remedy['value']}, after {remedy['reason']}", "yellow"))

    incidents = report["incidents"][-_INCIDENTS_SHOWN:]
    parts.append(line("\nlatest incidents" if incidents else "\nno incidents", "bold"))
    parts += [line(f"{each['time']}  {each['summary']}; {each['action']}") for each in incidents]
    if incidents and in_full:
        parts.append(incident_block(incidents[-1], width)[1:])
    return Group(*parts)
