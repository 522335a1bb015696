"""Refuses a config whose optional feature is not installed."""

import importlib.util
from contextlib import suppress

from launcher.errors import StartError


def require_extra(extra: str, module: str, wanted_by: str) -> None:
    with suppress(ModuleNotFoundError):
        if importlib.util.find_spec(module):
            return
    raise StartError(f"{wanted_by} needs the extra `{extra}`; in a checkout: pip install '.[{extra}]'")
