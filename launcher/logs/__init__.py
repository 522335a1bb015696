"""The launcher's log: structlog events, written to stderr by a thread of their own."""

import logging
import os
from typing import Any

import structlog

from launcher.config.schema import LogConfig
from launcher.logs.sink import LAUNCHER_FIELDS, STDERR, Sink


def configure(config: LogConfig) -> Sink:
    for_people = os.isatty(STDERR) if config.format == "auto" else config.format == "console"
    sink = Sink(console=for_people)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            _as_sink_arguments,
        ],
        logger_factory=lambda *_: sink,
    )
    set_level(config)
    return sink


def _as_sink_arguments(_logger: object, _method: str, event: Any) -> tuple[tuple[Any], dict[str, Any]]:
    """structlog calls the sink with the positional and keyword arguments that its last processor returns."""
    return ({**LAUNCHER_FIELDS, **event},), {}


def set_level(config: LogConfig) -> None:
    level = logging.getLevelNamesMapping()[config.level.upper()]
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))
