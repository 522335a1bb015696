"""The server's settings."""

from launcher.config.schema import Config
from launcher.config.sources import load_config

__all__ = ["Config", "load_config"]
