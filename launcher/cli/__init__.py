"""The `launcher` command. Each subcommand imports what it needs when it runs, so that `run` stays small."""

from functools import partial
from typing import Annotated

import typer

from launcher.cli import bench, check, fleet, incidents, options, report, run, status, tgi, usage, vllm
from launcher.cli.talk import chat, generate
from shard_proto import VERSION

app = typer.Typer(
    cls=usage.Group,
    epilog="`launcher COMMAND --help` tells more about each command.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_command = partial(app.command, cls=usage.Command)

_start = partial(_command, rich_help_panel="Start a server", context_settings=options.TAKES_PEERS_FLAGS)
_start(epilog=tgi.HELP)(run.run)
_start(epilog=vllm.HELP)(run.serve)
_start(epilog=tgi.HELP)(check.check)

_use = partial(_command, rich_help_panel="Use it")
_use()(chat.chat)
_use()(generate.generate)
_use()(bench.bench)

_watch = partial(_command, rich_help_panel="See how it is doing")
_watch()(status.status)
_watch()(incidents.incidents)
_watch()(report.report)

_change = partial(_command, rich_help_panel="Change it without failing a request")
_change()(fleet.reload)
_change()(fleet.drain)
_change()(fleet.resume)
_change()(fleet.restart)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardkeeper {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """shardkeeper: an LLM inference server that never hangs, never dies silently and never drops a request."""
