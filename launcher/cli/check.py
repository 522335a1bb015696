"""`launcher check`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import Arguments, AsJson, Model, Settings, config_source
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.config import Config
    from shard_proto.v1.control_pb2 import PreflightResult

HardwareFile = Annotated[
    Path | None,
    typer.Option("--hardware", metavar="FILE", help="Plan for the machine in this JSON file, as --json prints it."),
]


def check(
    arguments: Arguments = None,
    model: Model = None,
    settings: Settings = None,
    hardware: HardwareFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the hardware, the plan and every problem, without loading the model."""
    from launcher.cli import check_report

    source = config_source(arguments, model, settings)
    config, result = _preflight(source.load, hardware)
    report = check_report.as_dict(result, config)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(printable(check_report.as_text(report)))
    raise typer.Exit(max([result.exit_code, *(each.exit_code for each in result.models)]))


def _preflight(load: Callable[[], "Config"], hardware_file: Path | None) -> tuple["Config", "PreflightResult"]:
    """A mistake in the config or in the hardware file is a result like any other problem."""
    from launcher import logs
    from launcher.config import Config
    from launcher.errors import StartError
    from launcher.host.hardware import read_overrides
    from launcher.supervisor import main
    from shard_proto.v1.control_pb2 import PreflightResult

    try:
        config = load()
        hardware_json = read_overrides(hardware_file) if hardware_file else ""
        sink = logs.configure(config.log)
        try:
            return config, main.check(config, hardware_json, sink)
        finally:
            sink.close()
    except StartError as error:
        return Config(), PreflightResult(problems=error.problems, exit_code=error.exit_code)
