"""The `launcher` command. Each subcommand imports what it needs when it runs, so that `run` stays small."""

from typing import Annotated

import typer

from launcher.cli import bench, check, fleet, generate, incidents, options, report, run, status, tgi, vllm
from shard_proto import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=options.TAKES_PEERS_FLAGS, epilog=tgi.HELP)(run.run)
app.command(context_settings=options.TAKES_PEERS_FLAGS, epilog=vllm.HELP)(run.serve)
app.command(context_settings=options.TAKES_PEERS_FLAGS, epilog=tgi.HELP)(check.check)
app.command()(status.status)
app.command()(incidents.incidents)
app.command()(report.report)
app.command()(fleet.drain)
app.command()(fleet.resume)
app.command()(fleet.restart)
app.command()(fleet.reload)
app.command()(generate.generate)
app.command()(generate.chat)
app.command()(bench.bench)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardkeeper {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """shardkeeper: an LLM inference server that never hangs, never dies silently and never drops a request."""
