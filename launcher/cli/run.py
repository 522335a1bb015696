"""`launcher run`."""

import os
from contextlib import suppress

import typer

from launcher.cli.options import ConfigPath, Model, Settings, overrides

_TERMINATION_LOG = "/dev/termination-log"


def run(config: ConfigPath = None, model: Model = None, settings: Settings = None) -> None:
    """Serve a model in the foreground."""
    import structlog

    from launcher import logs
    from launcher.config import load_config
    from launcher.config.schema import LogConfig
    from launcher.errors import StartError
    from launcher.supervisor.main import serve

    given, sink, log = overrides(model, settings), None, structlog.get_logger()
    try:
        loaded = load_config(config, given)
        serve(loaded, sink := logs.configure(loaded.log))
        log.info("stopped")
    except StartError as error:
        sink = sink or logs.configure(LogConfig())
        log.critical(str(error), exit_code=error.exit_code)
        _leave_for_kubernetes(str(error))
        raise typer.Exit(error.exit_code) from None
    finally:
        if sink:
            sink.close()


def _leave_for_kubernetes(message: str) -> None:
    with suppress(OSError), open(os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK), "wb") as file:
        file.write(message.encode(errors="replace")[:4096])
