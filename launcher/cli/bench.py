"""`launcher bench`."""

import json
import os
import random
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from launcher.cli.options import ApiKey, AsJson, fail, http_url

_LABELS = {
    "output_tokens_per_second": "output tokens/s",
    "input_tokens_per_second": "input tokens/s",
    "ttft_ms_p50": "first token, ms, median",
    "ttft_ms_p99": "first token, ms, p99",
    "itl_ms_p50": "between tokens, ms, median",
    "itl_ms_p99": "between tokens, ms, p99",
}


def bench(
    url: Annotated[str, typer.Option(help="The server to measure.")] = "http://127.0.0.1:8000",
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="A second server, run in turns with the first.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Streams at once.")] = 1,
    input_tokens: Annotated[int, typer.Option(min=1)] = 128,
    output_tokens: Annotated[int, typer.Option(min=1)] = 128,
    requests: Annotated[int | None, typer.Option(min=1, help="Per round; by default the concurrency.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Figures are medians over these.")] = 5,
    model: Annotated[str | None, typer.Option(help="By default the first that each server lists.")] = None,
    text_prompts: Annotated[bool, typer.Option("--text-prompts", help="Send words, not token ids.")] = False,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Load-test any OpenAI-compatible server."""
    from launcher.bench.figures import Figures, medians, ratios
    from launcher.bench.load import BenchError, Target, Workload

    workload = Workload(concurrency, requests or concurrency, input_tokens, output_tokens, text_prompts)
    rng = random.Random()  # unseeded: a second run must not hit the first one's cache
    try:
        targets = [Target(http_url(each), model, api_key) for each in (url, against) if each]
        results: dict[Target, list[Figures]] = {target: [] for target in targets}
        warm_up = replace(workload, requests=1, input_tokens=min(input_tokens, 32), output_tokens=min(output_tokens, 8))
        for target in targets:
            target.run(warm_up, warm_up.prompts(rng))
        for index in range(rounds):
            prompts = workload.prompts(rng)
            for target in targets[:: -1 if index % 2 else 1]:  # neither always goes first
                results[target].append(target.run(workload, prompts))
    except BenchError as error:
        fail(error, os.EX_TEMPFAIL)
    report = {
        "workload": asdict(workload) | {"rounds": rounds},
        "servers": [{"url": target.url, **medians(figures)} for target, figures in results.items()],
        "ratio": ratios(*results.values()) if against else None,
    }
    print(json.dumps(report, indent=2) if as_json else _readable(report))


def _readable(report: dict[str, Any]) -> str:
    servers = report["servers"]
    width = max(len(server["url"]) for server in servers) + 3
    heading = "{concurrency} at once, {input_tokens} tokens in, {output_tokens} out; medians of {rounds} rounds"
    lines = [heading.format_map(report["workload"]), " " * 26 + "".join(f"{each['url']:>{width}}" for each in servers)]
    for key, label in _LABELS.items():
        if all(server[key] is not None for server in servers):
            lines.append(f"{label:26}" + "".join(f"{server[key]:{width}.1f}" for server in servers))
    if ratio := report["ratio"]:
        lines.append("throughput ratio {median:.2f}x (pairs from {min:.2f} to {max:.2f})".format_map(ratio))
    return "\n".join(lines)
