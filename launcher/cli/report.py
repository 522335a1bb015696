"""`launcher report`."""

import json
import os
import platform
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli import incidents
from launcher.cli.options import ApiKey, Arguments, CaCert, ConfigSource, Model, Settings, config_source, fail
from launcher.cli.server_http import Refused, ServerHttp, Unreachable
from launcher.wording import printable
from shard_proto import VERSION

if TYPE_CHECKING:
    from launcher.config import Config

_STANDARD_OUTPUT = "-"
_PRIVATE = 0o600
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PARTS = ("versions", "settings", "hardware", "plan", "status", "incidents")


def report(
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to write it; - is the standard output.")
    ],
    arguments: Arguments = None,
    model: Model = None,
    settings: Settings = None,
    url: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="LAUNCHER_URL", help="The server's HTTP address; by default the config's."),
    ] = None,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Write one JSON file for a bug report: versions, settings, hardware, plan, status and incidents.

    It holds no key and no prompt. Nothing is downloaded, and no server has to run.

    Example: launcher report config.toml --output report.json
    """
    gathering = _Report(config_source(arguments, model, settings), api_key)
    gathering.ask_server(url, api_key, ca_cert)
    gathering.run_preflight()
    contents = gathering.contents()
    _write(output, json.dumps(contents, indent=2) + "\n")
    for part, reason in contents["missing"].items():
        print(printable(f"no {part}: {reason}"), file=sys.stderr)
    if output != _STANDARD_OUTPUT:
        print(printable(f"wrote {output}; it names this machine's paths and models, so look at it before you send it"))


class _Report:
    """A part that cannot be had is None, and `missing` says why."""

    def __init__(self, source: ConfigSource, api_key: str | None) -> None:
        from launcher.errors import StartError
        from launcher.history.redaction import Redactor

        self._loose_settings = source.loosely()
        self._parts: dict[str, Any] = dict.fromkeys(_PARTS) | {"versions": _versions()}
        self._missing: dict[str, str] = {}
        self._notes: list[str] = []
        self._config: Config | None = None
        try:
            self._config = source.load()
        except StartError as error:
            self._missing["settings"] = str(error)
        self._redactor = Redactor(self._config, api_key)
        if self._config:
            self._parts["settings"] = self._redactor.settings(self._config)

    def ask_server(self, url: str | None, api_key: str | None, ca_cert: Path | None) -> None:
        """A server that runs knows best where its history is. Without one, the folder is read."""
        try:
            server = self._server(url, api_key, ca_cert)
            self._parts["status"] = self._redactor.status(server.status(with_memory=True))
            self._notes.append("A server was running, so the plan is for the memory that it left free.")
            found = incidents.from_server(server)
        except (Unreachable, Refused) as error:
            if self._parts["status"] is None:
                self._missing["status"] = str(error)
            try:
                found = incidents.from_folder(self._loose_settings)
            except incidents.Unreadable as unreadable:
                self._missing["incidents"] = str(unreadable)
                return
        self._parts["incidents"] = [self._redactor.incident(each) for each in found.incidents]
        self._notes += [f"The incidents are those {found.where}.", *found.remarks]

    def run_preflight(self) -> None:
        """As `launcher check`, but offline. Without a config, it still finds the hardware."""
        from launcher import logs
        from launcher.cli import check_report
        from launcher.config import Config
        from launcher.config.schema import LogConfig
        from launcher.errors import StartError
        from launcher.supervisor import main

        config = self._config or Config()
        only_once = config.supervisor.model_copy(update={"max_restarts": 0})
        os.environ["HF_HUB_OFFLINE"] = "1"
        sink = logs.configure(LogConfig(level="error"))
        try:
            result = main.check(config.model_copy(update={"supervisor": only_once}), "", sink)
        except StartError as error:
            self._missing["hardware"] = self._missing["plan"] = str(error)
            return
        finally:
            sink.close()
        checked = self._redactor.data(check_report.as_dict(result, config))
        problems = "\n".join(checked["problems"])
        if self._config:
            self._parts |= checked
        else:
            self._parts["hardware"] = checked["hardware"]
        if not checked["hardware"]:
            self._missing["hardware"] = problems
        if not self._config:
            self._missing["plan"] = "it needs the settings"
        elif not checked["plan"]:
            self._missing["plan"] = problems or "the config has no model"
        if "HF_HUB_OFFLINE" in problems:
            self._notes.append("The report itself has set HF_HUB_OFFLINE, so that nothing is downloaded.")

    def contents(self) -> dict[str, Any]:
        return {
            "created": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "missing": self._redactor.data(self._missing),
            "notes": self._redactor.data(self._notes),
            **self._parts,
        }

    def _server(self, url: str | None, api_key: str | None, ca_cert: Path | None) -> ServerHttp:
        """What the options leave open is taken from the config."""
        from launcher.config.schema import ServerConfig

        server = self._config.server if self._config else ServerConfig()
        named_keys = [key.key for key in self._config.key] if self._config else []
        api_key = api_key or server.api_key or next(iter(named_keys), None)
        if url:
            return ServerHttp.at(url, api_key, ca_cert)
        port = server.http_port if self._config else self._loose_settings.http_port
        if not port:
            raise Unreachable("server.http_port does not say where the server listens; give --url")
        host = server.host.strip("[]")
        host = _LOOPBACK_FOR_WILDCARD.get(host, host)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return ServerHttp.at(address, api_key, ca_cert or (Path(server.tls_cert) if server.tls_cert else None))


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"shardkeeper": VERSION, "python": platform.python_version(), "system": platform.platform()}
    with suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("shardkeeper") or []:
            name = re.split(r"[^\w.-]", requirement)[0]
            if not re.search(r"extra == .(dev|clients).", requirement):
                with suppress(metadata.PackageNotFoundError):
                    versions.setdefault(name, metadata.version(name))
    return versions


def _write(output: str, text: str) -> None:
    if output == _STANDARD_OUTPUT:
        print(text, end="")
        return
    try:
        with open(os.path.expanduser(output), "w", opener=lambda path, flags: os.open(path, flags, _PRIVATE)) as file:
            file.write(text)
    except OSError as error:
        fail(f"cannot write {output}: {error.strerror}; give another --output, or - to print it", os.EX_CANTCREAT)
