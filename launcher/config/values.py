"""Kinds of value, each accepted in the ways that people write it."""

import json
import re
import tomllib
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

_SECONDS_IN_UNIT = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|sec|s|min|m|h) ?")
_GPU_NAME = re.compile(r"\d+|(?i:GPU|MIG)-.+")
_HOST = re.compile(r"[a-z\d_.-]+(:\d+)?")
_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://[^\s/*]+")
_DEFAULT_PORT = re.compile(r":(80|443)$")
_INT32_MAX = 2**31 - 1  # Counts travel in protobuf messages.


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return fold_case(value)


def _duration(value: Any) -> Any:
    value = _number(value)
    if not isinstance(value, str) or re.fullmatch(r"-?[\d.]+", value):
        return value
    left_over = _DURATION_PART.sub("", value)
    if not value or left_over:
        raise ValueError('should be seconds, or a duration such as "30s", "500ms" or "1m30s"')
    return sum(float(amount) * _SECONDS_IN_UNIT[unit] for amount, unit in _DURATION_PART.findall(value))


def _items(value: Any) -> list[str]:
    """The items of a list, or of its spelling in a flag or a variable."""
    items = value if isinstance(value, list | tuple) else re.findall(r"""[^\s,\[\]"']+""", str(value))
    return [str(item).strip() for item in items]


def _hosts(value: Any) -> Any:
    hosts = [_DEFAULT_PORT.sub("", host.lower()) for host in _items(value)]
    if not all(_HOST.fullmatch(host) for host in hosts):
        raise ValueError('should be a list of hosts, such as ["images.example.com", "10.0.0.5:9000"]')
    return hosts


def _names(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        raise ValueError('should be a list of names, such as ["gpt-4o"]')
    return _items(value)


def _origins(value: Any) -> Any:
    """As a browser sends them: in lower case, with no path and no default port."""
    origins = [origin.lower().removesuffix("/") for origin in _items(value)]
    if not all(_ORIGIN.fullmatch(origin) for origin in origins):
        raise ValueError('should be a list of origins, such as ["https://chat.example.com"], or "*"')
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def _root_path(value: Any) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.~/-]*", value.strip(), re.ASCII):
        raise ValueError('should be the start of a path, such as "/llm"')
    return "".join(f"/{part}" for part in value.strip().split("/") if part)


def _table(value: Any) -> Any:
    """A flag or a variable gives a table in JSON or in TOML."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value) if re.match(r'\s*\{\s*"[^"]*"\s*:', value) else tomllib.loads(f"t = {value}")["t"]
    if not isinstance(value, dict | BaseModel):
        raise ValueError("should be a table, such as { name = 1 }")
    return value


def _one_or_more_tables(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    return [value] if value != {} else []


def _key_tables(value: Any) -> Any:
    tables = _one_or_more_tables(value)
    if not all(isinstance(table, dict | BaseModel) for table in tables):
        raise ValueError("should be tables: write [[key]] above the name and the key of each, or set server.api_key")
    return tables


def _sampling_table(value: Any) -> Any:
    if value is None:
        return None
    if fold_case(value) in ("model", "none"):
        return {"from_model": fold_case(value) == "model"}
    try:
        return _table(value)
    except ValueError:
        raise ValueError('should be "model", "none", or a table such as { temperature = 0.6 }') from None


def _gpus(value: Any) -> Any:
    if fold_case(value) == "auto":
        return "auto"
    names = _items(value)
    distinct = len(set(names)) == len(names)
    well_formed = all(_GPU_NAME.fullmatch(name) for name in names)
    if not (names and distinct and well_formed):
        raise ValueError('should be "auto" or a list of distinct GPU indices or UUIDs')
    return names


def _worker_gpus(value: Any) -> Any:
    if value == []:  # It hides every GPU from the worker.
        return value
    names = _gpus(value)
    if names == "auto":
        raise ValueError("should be a list of GPU indices or UUIDs")
    return names


def _name(value: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", value):
        raise ValueError("should be 1 to 64 letters, digits, dots, dashes or underscores")
    return value


def _command(value: Any) -> Any:
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError('should be a list of arguments, such as ["python", "serve.py"]; no shell reads it')
    return value


def _word(value: Any) -> Any:
    """Makes text of an argument or a variable's value, so that a number needs no quotes."""
    if type(value) not in (str, int, float) or "\0" in str(value):
        raise ValueError("should be text or a number")
    return str(value)


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return value


def _api_key(value: Any) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{1,1024}", value.strip()):
        raise ValueError("should be up to 1,024 printable ASCII characters without spaces, as a header can carry")
    return value.strip()


def _url(value: Any) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r"(?i:https?)://[^\s/]+\S*", value.strip()):
        raise ValueError("should be a URL that starts with http:// or https://")
    return value.strip()


def expecting(description: str) -> WrapValidator:
    """Gives one message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(_number(value))
        except (ValidationError, ValueError):
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


AnyCase = BeforeValidator(fold_case)
Number = BeforeValidator(_number)
Text = Annotated[str, Field(min_length=1), BeforeValidator(_stripped)]
ApiKey = Annotated[str, BeforeValidator(_api_key)]
Url = Annotated[str, BeforeValidator(_url)]
Count = Annotated[int, Field(ge=1, le=_INT32_MAX), Number]
NonNegative = Annotated[int, Field(ge=0, le=_INT32_MAX), Number]
AutoCount = Annotated[Literal["auto"] | Count, expecting('"auto" or a positive whole number')]
AutoBytes = Annotated[
    Literal["auto"] | Annotated[int, Field(ge=64 << 20, le=1 << 50), Number],
    expecting(f'"auto" or a number of bytes, at least {64 << 20}'),
]
AutoAmount = Annotated[Literal["auto"] | NonNegative, expecting('"auto" or a whole number')]
Fraction = Annotated[float, Field(gt=0, le=1), Number]
Gpus = Annotated[Literal["auto"] | list[str], BeforeValidator(_gpus)]
Hosts = Annotated[tuple[str, ...], BeforeValidator(_hosts)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_names)]
Origins = Annotated[tuple[str, ...], BeforeValidator(_origins)]
RootPath = Annotated[str, BeforeValidator(_root_path)]
Table = BeforeValidator(_table)
Adapters = Annotated[dict[Text, Text], Table]
OneOrMoreTables = BeforeValidator(_one_or_more_tables)
KeyTables = BeforeValidator(_key_tables)
SamplingTable = BeforeValidator(_sampling_table)
WorkerGpus = Annotated[list[str], BeforeValidator(_worker_gpus)]
Name = Annotated[str, AfterValidator(_name)]
Word = Annotated[str, BeforeValidator(_word)]
Command = Annotated[list[Word], BeforeValidator(_command)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]
Priority = Annotated[int, Field(ge=-_INT32_MAX, le=_INT32_MAX), Number]
Port = Annotated[int, Field(ge=0, le=65535), Number]
Seconds = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_duration)]
StallSeconds = Annotated[float, Field(ge=0.5, le=1e9), BeforeValidator(_duration)]
