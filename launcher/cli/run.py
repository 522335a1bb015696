"""`launcher run` and `launcher serve`."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from launcher.cli import vllm
from launcher.cli.options import (
    WITHOUT_A_CONFIG,
    Arguments,
    ConfigSource,
    Model,
    Settings,
    config_source,
    make_source,
    parse_setting,
)

_TERMINATION_LOG = "/dev/termination-log"
_TERMINATION_LOG_BYTES = 4096  # Kubernetes keeps no more.


def run(arguments: Arguments = None, model: Model = None, settings: Settings = None) -> None:
    """Serve a model, or all that a config file names, until Ctrl-C.

    It downloads the model if need be, and listens at http://127.0.0.1:8000 unless a setting says otherwise.

    Examples:
      launcher run HuggingFaceTB/SmolLM2-135M-Instruct
      launcher run config.toml --set server.http_port=9000
    """
    _run_server(config_source(arguments, model, settings))


def serve(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help="A Hugging Face id, folder or .gguf file.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Serve a model, with the flags of `vllm serve`.

    Example:
      launcher serve Qwen/Qwen3-8B --max-model-len 8192
    """
    overrides, notes = vllm.from_flags(arguments or [])
    overrides += map(parse_setting, settings or [])
    _run_server(make_source(None, overrides, [*vllm.from_environment(os.environ), *WITHOUT_A_CONFIG], notes))


def _run_server(source: ConfigSource) -> None:
    import structlog

    from launcher import logs
    from launcher.config.schema import LogConfig
    from launcher.errors import StartError
    from launcher.history.recorder import record_refused_config
    from launcher.supervisor import main as supervisor

    log = structlog.get_logger()
    sink = None  # There is none until the config has said how to log.
    try:
        config = source.load()
        sink = logs.configure(config.log)
        for remark in source.remarks:
            log.warning(remark)
        supervisor.serve(config, source.load, sink)
        log.info("stopped")
    except StartError as error:
        if sink is None:
            sink = logs.configure(LogConfig())
            record_refused_config(error, source.loosely())
        log.critical(str(error), exit_code=error.exit_code)
        _write_termination_log(str(error))
        raise typer.Exit(error.exit_code) from None
    finally:
        if sink is not None:
            sink.close()


def _write_termination_log(message: str) -> None:
    """Kubernetes shows this file as the reason why a container ended. Elsewhere it is absent, and is not made."""
    with suppress(OSError):
        descriptor = os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        with open(descriptor, "wb") as file:
            file.write(message.encode(errors="replace")[:_TERMINATION_LOG_BYTES])
