"""`launcher status`."""

import json
import os
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from launcher.cli.options import DEFAULT_URL, ApiKey, AsJson, CaCert, Url, fail, source_of
from launcher.cli.server_http import Refused, ServerHttp, Unreachable

_WATCH_INTERVAL_SECONDS = 1


def status(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Show what a running server is doing, and what has failed lately.

    It lists models, replicas, shards, devices, commands under way and the latest incidents. A browser shows the same
    at the server's /ui.

    Examples:
      launcher status --watch
      launcher status --url https://example.com/llm --json
    """
    # Scripts for version 0.1 may give one certificate for all their servers, and let each URL say whether it has TLS.
    is_plain = url.startswith("http://") and source_of(context, "url") == "COMMANDLINE"
    server = ServerHttp.at(url, api_key, None if is_plain else ca_cert)
    if watch:
        _watch(server, as_json=as_json)
        return
    try:
        report = server.status(with_memory=not as_json)
    except (Unreachable, Refused) as error:
        fail(error, os.EX_TEMPFAIL)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _show(report: dict[str, Any], *, explain_last_incident: bool = True) -> None:
    from rich.console import Console

    from launcher.cli.status_view import render

    console = Console(highlight=False)
    width = console.width if console.is_terminal else None
    console.print(render(report, width, explain_last_incident=explain_last_incident), soft_wrap=width is None)


def _watch(server: ServerHttp, *, as_json: bool) -> None:
    """Goes on until Ctrl-C, also while the server is away."""
    from rich.live import Live

    from launcher.cli.status_view import render

    with suppress(KeyboardInterrupt), Live(auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                report = server.status(with_memory=not as_json)
            except (Unreachable, Refused) as error:
                report = {"error": str(error)}
            if as_json:
                print(json.dumps(report), flush=True)
            elif live.console.is_terminal:
                live.update(render(report, live.console.width), refresh=True)
            else:
                _show(report, explain_last_incident=False)
            time.sleep(_WATCH_INTERVAL_SECONDS)
