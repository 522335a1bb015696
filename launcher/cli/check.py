"""`launcher check`."""

import json
import shutil
import sys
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
    """Show the hardware, and how a model would run on it.

    It lists every problem that a start would meet. It downloads the model, but neither loads it nor opens a port. With
    no config and no model, it still shows the hardware.

    Examples:
      launcher check config.toml
      launcher check --json > machine.json
      launcher check Qwen/Qwen3-8B --hardware machine.json
    """
    from launcher.cli import check_report

    source = config_source(arguments, model, settings)
    config, result = _preflight(source.load, hardware)
    report = check_report.as_dict(result, config)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(printable(check_report.as_text(report, width)))
    raise typer.Exit(max([result.exit_code, *(each.exit_code for each in result.models)]))


def _preflight(load: Callable[[], "Config"], hardware_file: Path | None) -> tuple["Config", "PreflightResult"]:
    """A mistake in the config is a result like any other problem, and the hardware is shown all the same."""
    from launcher.config import Config
    from launcher.errors import StartError

    try:
        config = load()
    except StartError as error:
        result = _run_preflight(Config(), hardware_file)
        result.problems.extend(error.problems)
        result.exit_code = error.exit_code
        return Config(), result
    return config, _run_preflight(config, hardware_file)


def _run_preflight(config: "Config", hardware_file: Path | None) -> "PreflightResult":
    from launcher import logs
    from launcher.errors import StartError
    from launcher.host.hardware import read_overrides
    from launcher.supervisor import main
    from shard_proto.v1.control_pb2 import PreflightResult

    sink = logs.configure(config.log)
    try:
        return main.check(config, read_overrides(hardware_file) if hardware_file else "", sink)
    except StartError as error:
        return PreflightResult(problems=error.problems, exit_code=error.exit_code)
    finally:
        sink.close()
