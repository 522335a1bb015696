"""Refuses a config whose optional feature is not installed."""

import importlib.util

from launcher.errors import StartError

VISION_MODULES = ("transformers", "PIL", "httpx")  # those that the extra `vision` brings


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # A package above it is missing.
        return False


def require_extra(extra: str, module: str, wanted_by: str) -> None:
    if not is_installed(module):
        raise StartError(f"{wanted_by} needs the extra `{extra}`; in a checkout: pip install '.[{extra}]'")
