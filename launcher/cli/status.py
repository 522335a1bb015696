"""`launcher status`."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli.options import ApiKey, AsJson, CaCert, fail, http_url
from launcher.proxies import open_url

_TIMEOUT_SECONDS = 10
_WATCH_INTERVAL_SECONDS = 1


class _Unreachable(Exception):
    """The server gave no status. The message says what to do about it."""


def status(
    url: Annotated[str, typer.Option(help="The server's HTTP address.")] = "http://127.0.0.1:8000",
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Show replicas, shards, phases and recent incidents."""
    scheme = "https" if ca_cert else "http"
    fetch = partial(_fetch, http_url(url, scheme), api_key, ca_cert)
    if watch:
        _watch(fetch, as_json=as_json)
        return
    try:
        report = fetch()
    except _Unreachable as error:
        fail(error, os.EX_TEMPFAIL)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _show(report: dict[str, Any]) -> None:
    from rich.console import Console

    from launcher.cli.status_view import render

    console = Console(highlight=False)
    console.print(render(report, console.width, explain_last_incident=True))


def _watch(fetch: Callable[[], dict[str, Any]], *, as_json: bool) -> None:
    """Goes on until Ctrl-C, also while the server is away."""
    from rich.live import Live

    from launcher.cli.status_view import render

    with suppress(KeyboardInterrupt), Live(auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                report = fetch()
            except _Unreachable as error:
                report = {"error": str(error)}
            if as_json:
                print(json.dumps(report), flush=True)
            elif live.console.is_terminal:
                live.update(render(report, live.console.width), refresh=True)
            else:
                live.console.print(render(report, live.console.width))
            time.sleep(_WATCH_INTERVAL_SECONDS)


def _fetch(url: str, api_key: str | None, ca_cert: Path | None) -> dict[str, Any]:
    import http.client
    import ssl
    import urllib.request

    headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    try:
        request = urllib.request.Request(f"{url.removesuffix('/status')}/status", headers=headers)
        tls_context = ssl.create_default_context(cafile=ca_cert) if ca_cert else None
        with open_url(request, _TIMEOUT_SECONDS, tls_context) as response:
            report = json.load(response)
        if not isinstance(report, dict) or "launcher_pid" not in report:
            raise ValueError("the answer is not shardkeeper's")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "code", None) == http.HTTPStatus.UNAUTHORIZED:
            raise _Unreachable(f"{url} needs its API key; set LAUNCHER_API_KEY") from None
        reason = getattr(error, "reason", error)
        raise _Unreachable(
            f"no status from {url} ({reason}); is the server running, and is --url its HTTP address?"
        ) from None
    return report
