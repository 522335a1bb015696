"""The flags and variables of TGI's launcher, as settings."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import typer

if TYPE_CHECKING:
    from launcher.config.sources import Override

_SETTINGS = {
    "model-id": "model.id",
    "revision": "model.revision",
    "dtype": "model.dtype",
    "max-total-tokens": "model.max_context",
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
_FLAG = re.compile(r"--([\w-]+)(?:=(.*))?|-(p)=?(.+)?", re.DOTALL)

HELP = "TGI's flags work too: " + ", ".join(f"--{name}" for name in (*_SETTINGS, "json-output", *_NOT_NEEDED)) + "."


class Translation(NamedTuple):
    overrides: list["Override"]
    notes: list[str]
    positional: list[str]


def from_flags(arguments: Sequence[str]) -> Translation:
    """Takes what our own options have left over."""
    found, rest = Translation([], [], []), iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            found.positional.append(argument)
            continue
        match = _FLAG.fullmatch(argument)
        name = "" if not match else "port" if match[3] else match[1].replace("_", "-")
        if not match or name not in (*_SETTINGS, *_NOT_NEEDED, *_SWITCHES):
            raise typer.BadParameter(f"no such option: {argument.partition('=')[0]}")
        value = match[2] if match[2] is not None else match[4]
        if name in _SWITCHES and value is not None:
            raise typer.BadParameter(f"--{name} takes no value")
        if name not in _SWITCHES and value is None and (value := next(rest, "--")).startswith("--"):
            raise typer.BadParameter(f"{argument} needs a value")
        if name in _NOT_NEEDED:
            found.notes.append(f"--{name} is not needed: {_NOT_NEEDED[name]}")
        else:
            found.overrides.append((_SETTINGS.get(name, "log.format"), "json" if value is None else value, f"--{name}"))
    return found


def from_environment(environment: Mapping[str, str], flags: Translation) -> list["Override"]:
    """Names such as DTYPE and API_KEY could be anyone's, so they count only if the model was named TGI's way."""
    # Never HOSTNAME, which every container sets.
    known = {name.upper().replace("-", "_"): key for name, key in _SETTINGS.items() if name != "hostname"}
    known["API_KEY"] = "server.api_key"
    as_tgi = environment.get("MODEL_ID") or any(origin == "--model-id" for _, _, origin in flags.overrides)
    return [
        (known[name], environment[name], name) for name in (known if as_tgi else _ALWAYS_READ) if environment.get(name)
    ]
