"""The launcher's log: structlog events, written to stderr by a thread of their own."""

import logging
import os
from typing import Any

import structlog

from launcher.config.schema import LogConfig
from launcher.logs.sink import Sink


def configure(config: LogConfig) -> Sink:
    sink = Sink(console=os.isatty(2) if config.format == "auto" else config.format == "console")

    def hand_over(_: object, __: str, event: Any) -> tuple[tuple[Any], dict[str, Any]]:
        return ({"process": "launcher", "replica": None, "rank": None, **event},), {}

    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso"), hand_over],
        logger_factory=lambda *_: sink,
    )
    set_level(config)
    return sink


def set_level(config: LogConfig) -> None:
    level = logging.getLevelNamesMapping()[config.level.upper()]
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))
