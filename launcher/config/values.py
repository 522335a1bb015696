"""Kinds of value, each accepted in the ways that people write it."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|sec|s|min|m|h) ?")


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
    if not value or _DURATION_PART.sub("", value):
        raise ValueError('should be seconds, or a duration such as "30s", "500ms" or "1m30s"')
    return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(value))


def _items(value: Any) -> list[str]:
    """Of a list, or of its spelling in a flag or a variable."""
    items = value if isinstance(value, list | tuple) else re.findall(r"""[^\s,\[\]"']+""", str(value))
    return [str(item).strip() for item in items]


def _hosts(value: Any) -> Any:
    hosts = [re.sub(r":(80|443)$", "", host.lower()) for host in _items(value)]
    if not all(re.fullmatch(r"[a-z\d_.-]+(:\d+)?", host) for host in hosts):
        raise ValueError('should be a list of hosts, such as ["images.example.com", "10.0.0.5:9000"]')
    return hosts


def _gpus(value: Any) -> Any:
    if isinstance(value, str) and fold_case(value) == "auto":
        return "auto"
    names = _items(value)
    if (
        not names
        or len(set(names)) < len(names)
        or not all(re.fullmatch(r"\d+|(?i:GPU|MIG)-.+", name) for name in names)
    ):
        raise ValueError('should be "auto" or a list of distinct GPU indices or UUIDs')
    return names


def _worker_gpus(value: Any) -> Any:
    if value != [] and (value := _gpus(value)) == "auto":
        raise ValueError("should be a list of GPU indices or UUIDs")
    return value


def _name(value: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", value):
        raise ValueError("should be 1 to 64 letters, digits, dots, dashes or underscores")
    return value


def _command(value: Any) -> Any:
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError('should be a list of arguments, such as ["python", "serve.py"]; no shell reads it')
    return value


def _word(value: Any) -> Any:
    """For an argument or a variable, where a number needs no quotes."""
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
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(_number(value))
        except (ValidationError, ValueError):
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


AnyCase = BeforeValidator(fold_case)
Number = BeforeValidator(_number)
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: v.strip() if isinstance(v, str) else v)]
ApiKey = Annotated[str, BeforeValidator(_api_key)]
Url = Annotated[str, BeforeValidator(_url)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1), Number]
NonNegative = Annotated[int, Field(ge=0, le=2**31 - 1), Number]
AutoCount = Annotated[Literal["auto"] | Count, expecting('"auto" or a positive whole number')]
AutoAmount = Annotated[Literal["auto"] | NonNegative, expecting('"auto" or a whole number')]
Fraction = Annotated[float, Field(gt=0, le=1), Number]
Gpus = Annotated[Literal["auto"] | list[str], BeforeValidator(_gpus)]
Hosts = Annotated[tuple[str, ...], BeforeValidator(_hosts)]
WorkerGpus = Annotated[list[str], BeforeValidator(_worker_gpus)]
Name = Annotated[str, AfterValidator(_name)]
Word = Annotated[str, BeforeValidator(_word)]
Command = Annotated[list[Word], BeforeValidator(_command)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]
Port = Annotated[int, Field(ge=0, le=65535), Number]
Seconds = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_duration)]
StallSeconds = Annotated[float, Field(ge=0.5, le=1e9), BeforeValidator(_duration)]
