"""Hides the secrets in a config, so that it can be shown to strangers."""

import re
from typing import Any

HIDDEN = "<hidden>"
_URL_USER = re.compile(r"(?<=://)\S*@")
_URL_QUERY = re.compile(r"(://[^\s?#]*[?#])\S+")
_PROGRAM = re.compile(r"[^\s=]+")
_FLAG = re.compile(r"--[a-z][a-z_.-]*|-[A-Za-z]")
_SHORT_NUMBER = re.compile(r"\d{1,5}|\d?\.\d{1,3}")


def hide_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes a whole config as JSON values. What is unset stays so."""
    shown: dict[str, Any] = _without_credentials_in_urls(settings)
    if shown["server"]["api_key"]:
        shown["server"]["api_key"] = HIDDEN
    for key in shown["key"]:
        if key["key"]:
            key["key"] = HIDDEN
    for worker in shown["worker"]:
        worker["env"] = dict.fromkeys(worker["env"], HIDDEN)
        program, *arguments = worker["command"]
        worker["command"] = [program if _PROGRAM.fullmatch(program) else HIDDEN, *map(_shown_argument, arguments)]
    return shown


def _without_credentials_in_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_credentials_in_urls(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_credentials_in_urls(each) for each in value]
    if isinstance(value, str):
        return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", value))
    return value


def _shown_argument(argument: str) -> str:
    """Only the program knows which of its arguments are secret, so just flags and numbers such as ports are shown."""
    flag, equals, value = argument.partition("=")
    if _FLAG.fullmatch(flag):
        return flag + equals + (_shown_value(value) if value else "")
    return _shown_value(argument)


def _shown_value(value: str) -> str:
    return value if _SHORT_NUMBER.fullmatch(value) else HIDDEN
