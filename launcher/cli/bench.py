"""`launcher bench`."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from launcher.cli.options import DEFAULT_URL, ApiKey, AsJson, CaCert, Url, fail, print_note
from launcher.cli.server_http import ServerHttp

_LABEL_WIDTH = 26
_COLUMN_GAP = 3
_LABELS = {
    "output_tokens_per_second": "output tokens/s",
    "input_tokens_per_second": "input tokens/s",
    "ttft_ms_p50": "first token, ms, median",
    "ttft_ms_p99": "first token, ms, p99",
    "itl_ms_p50": "between tokens, ms, median",
    "itl_ms_p99": "between tokens, ms, p99",
}


def bench(
    url: Url = DEFAULT_URL,
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="A second server, measured in turns with the first.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="Streams at once.")] = 1,
    input_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The length of each prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The length of each answer.")] = 128,
    requests: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Requests in each round; by default one for each stream.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Each figure is the median of so many rounds.")] = 5,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask; by default the first that each server lists.")
    ] = None,
    text_prompts: Annotated[
        bool, typer.Option("--text-prompts", help="Send words, for a server that takes no token ids.")
    ] = False,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
    as_json: AsJson = False,
) -> None:
    """Measure any OpenAI-compatible server, or compare two.

    Examples:
      launcher bench --concurrency 16
      launcher bench --url 127.0.0.1:8000 --against 127.0.0.1:8080
    """
    from launcher.bench.figures import medians, ratios
    from launcher.bench.load import BenchError, Target, Workload
    from launcher.bench.rounds import run_rounds

    urls = [url, against] if against else [url]
    # Of two servers, one may be without TLS.
    servers = [ServerHttp.at(each, api_key, None if against and "http://" in each else ca_cert) for each in urls]
    workload = Workload(concurrency, requests or concurrency, input_tokens, output_tokens, text_prompts)
    try:
        targets = [Target(server.url, model, server.api_key, server.tls_context) for server in servers]
        results = run_rounds(targets, workload, rounds, lambda number: print_note(f"round {number} of {rounds}"))
    except BenchError as error:
        fail(error, os.EX_TEMPFAIL)
    report = {
        "workload": asdict(workload) | {"rounds": rounds},
        "servers": [{"url": target.url, **medians(figures)} for target, figures in results.items()],
        "ratio": ratios(*results.values()) if against else None,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(_readable(report))


def _readable(report: dict[str, Any]) -> str:
    """Makes a table with a column for each server."""
    servers = report["servers"]
    urls = [server["url"] for server in servers]
    column_width = max(map(len, urls)) + _COLUMN_GAP
    heading = "{concurrency} at once, {input_tokens} tokens in, {output_tokens} out; medians of {rounds} rounds"
    lines = [heading.format_map(report["workload"]), _row("", urls, column_width)]
    for key, label in _LABELS.items():
        figures = [server[key] for server in servers]
        if None not in figures:
            cells = [f"{figure:.1f}" for figure in figures]
            lines.append(_row(label, cells, column_width))
    if report["ratio"]:
        lines.append("throughput ratio {median:.2f}x (pairs from {min:.2f} to {max:.2f})".format_map(report["ratio"]))
    return "\n".join(lines)


def _row(label: str, cells: Iterable[str], column_width: int) -> str:
    columns = "".join(cell.rjust(column_width) for cell in cells)
    return label.ljust(_LABEL_WIDTH) + columns
