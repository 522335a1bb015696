"""`launcher run`."""

import os
from contextlib import suppress

import typer

from launcher.cli.options import Arguments, Model, Settings, config_source

_TERMINATION_LOG = "/dev/termination-log"


def run(arguments: Arguments = None, model: Model = None, settings: Settings = None) -> None:
    """Serve a model in the foreground."""
    import structlog

    from launcher import logs
    from launcher.config.schema import LogConfig
    from launcher.errors import StartError
    from launcher.supervisor.main import serve

    (load, remarks), sink, log = config_source(arguments, model, settings), None, structlog.get_logger()
    try:
        config = load()
        sink = logs.configure(config.log)
        for remark in remarks:
            log.warning(remark)
        serve(config, load, sink)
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
