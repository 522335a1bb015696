"""The flags and variables of TGI's launcher, as settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from launcher.cli import vllm
from launcher.cli.usage import UsageError
from launcher.wording import nearest

if TYPE_CHECKING:
    from launcher.config.sources import Override

_SETTINGS = {
    "model-id": "model.id",
    "revision": "model.revision",
    "dtype": "model.dtype",
    "max-total-tokens": "model.max_context",
    "lora-adapters": "model.adapters",
    "num-shard": "shards.tensor_parallel",
    "max-batch-size": "shards.max_batch_size",
    "max-batch-prefill-tokens": "shards.max_step_tokens",
    "cuda-memory-fraction": "shards.gpu_memory_fraction",
    "hostname": "server.host",
    "port": "server.http_port",
    "max-input-tokens": "server.max_input_tokens",
    "max-input-length": "server.max_input_tokens",
    "max-concurrent-requests": "server.max_queue",
    "max-stop-sequences": "server.max_stop_sequences",
}
_NOT_NEEDED = {
    "master-port": "ranks find each other through a private file",
    "trust-remote-code": "no code from a checkpoint is ever run",
}
_SWITCHES = ("json-output", "trust-remote-code")
_ALWAYS_READ = ("MODEL_ID", "NUM_SHARD", "PORT")
_LONG_FLAG = re.compile(r"--(?P<name>[\w-]+)(?:=(?P<value>.*))?", re.DOTALL)
_SHORT_PORT_FLAG = re.compile(r"-p=?(?P<value>.+)?", re.DOTALL)
_FLAG_NAMES = (*_SETTINGS, "json-output", *_NOT_NEEDED)
_OWN_FLAG_NAMES = ("model", "set", "help")

HELP = "TGI's flags work too: " + ", ".join(f"--{name}" for name in _FLAG_NAMES) + "."


class Translation(NamedTuple):
    overrides: list["Override"]
    notes: list[str]
    positional: list[str]


def from_flags(arguments: Sequence[str]) -> Translation:
    """Takes the arguments that our own options have left over."""
    translation = Translation(overrides=[], notes=[], positional=[])
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):
            translation.positional.append(argument)
            continue
        name, value = _read_flag(argument, remaining)
        flag = f"--{name}"
        if name in _NOT_NEEDED:
            translation.notes.append(f"{flag} is not needed: {_NOT_NEEDED[name]}")
        elif name == "json-output":
            translation.overrides.append(("log.format", "json", flag))
        else:
            translation.overrides.append(_override(_SETTINGS[name], value or "", flag))
    return translation


def _override(setting: str, value: str, origin: str) -> "Override":
    return setting, _adapters(value, origin) if setting == "model.adapters" else value, origin


def _adapters(listed: str, origin: str) -> dict[str, str]:
    """Each entry is a hub id, which is also the adapter's name, or name=path. A hub id may end in @revision."""
    adapters: dict[str, str] = {}
    for entry in filter(None, map(str.strip, listed.split(","))):
        name, equals, source = entry.partition("=")
        if not equals:
            name, source = entry.partition("@")[0], entry
        if name in adapters:
            raise UsageError(f"{origin} has two adapters named {name!r}")
        adapters[name] = source
    return adapters


def _read_flag(argument: str, remaining: Iterator[str]) -> tuple[str, str | None]:
    """Gives a flag's name and value, which it may take from `remaining`. Only a switch has no value."""
    name, value = _split_flag(argument)
    if name not in _FLAG_NAMES:
        written = argument.partition("=")[0]
        raise UsageError(f"no such option: {written}; {_advice(name or written)}")
    if name in _SWITCHES:
        if value is not None:
            raise UsageError(f"--{name} takes no value")
        return name, None
    if value is None:
        value = next(remaining, None)
        if value is None or value.startswith("--"):
            raise UsageError(f"{argument} needs a value")
    return name, value


def _advice(unknown: str) -> str:
    if unknown in ("config", "-c"):
        return "give the config file by itself, as in `launcher run config.toml`"
    if setting := vllm.setting_for(unknown):
        return f"use --set {setting}=VALUE, or `launcher serve`, which takes vLLM's flags"
    meant = nearest(unknown, (*_OWN_FLAG_NAMES, *_FLAG_NAMES))
    return f"did you mean --{meant}?" if meant else "--set section.key=value changes any setting"


def _split_flag(argument: str) -> tuple[str, str | None]:
    """Gives the long name and the attached value. The name is empty if the argument has no flag's form."""
    long_flag = _LONG_FLAG.fullmatch(argument)
    if long_flag:
        return long_flag["name"].replace("_", "-"), long_flag["value"]
    port_flag = _SHORT_PORT_FLAG.fullmatch(argument)
    if port_flag:
        return "port", port_flag["value"]
    return "", None


def from_environment(environment: Mapping[str, str], flags: Translation) -> list["Override"]:
    """Names such as DTYPE and API_KEY could be anyone's, so they count only if the model was named TGI's way."""
    settings = _settings_by_variable()
    has_model_id_flag = any(flag == "--model-id" for _, _, flag in flags.overrides)
    started_as_tgi = has_model_id_flag or environment.get("MODEL_ID")
    variables = settings if started_as_tgi else _ALWAYS_READ
    overrides: list[Override] = []
    for variable in variables:
        value = environment.get(variable)
        if value:
            overrides.append(_override(settings[variable], value, variable))
    return overrides


def _settings_by_variable() -> dict[str, str]:
    settings = {name.upper().replace("-", "_"): setting for name, setting in _SETTINGS.items()}
    del settings["HOSTNAME"]  # Every container sets it.
    settings["API_KEY"] = "server.api_key"
    return settings
