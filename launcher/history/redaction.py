"""What a bug report may hold. Text that could quote a request is left out whole, since no pattern can find a prompt."""

import os
import re
from collections.abc import Iterable
from typing import Any

from launcher.config import Config
from launcher.config.redaction import HIDDEN
from launcher.history.format import Json
from shard_proto.progress import Phase
from shard_proto.v1.inference_pb2 import Incident

_NEVER_SEE_REQUESTS = ("preflight", "monitor", "spare")
_KNOWN_FIELDS = (*Incident.DESCRIPTOR.fields_by_name, "run")
_RUN_FIELDS = ("id", "started", "version", "pid", "http_port", "models")

# The start of each line of a stack that says where, as Python, faulthandler and py-spy write it.
_PLACE = re.compile(
    r"""
      \s*File\ "[^"]+",\ line\ \d+,?\ in\ [\w<>.]+$
    | \s+[\w<>.]+\ \(\S+:\d+\)$
    | (Current\ thread|Thread|Process)\ (0x[\da-f]+|\d+)
    | Traceback\ \(most\ recent\ call\ last\):$
    | replica\ \d+(\ rank\ \d+)?:$
    | [\w.]*[a-z](Error|Exception)(?=:|$)
    """,
    re.VERBOSE | re.ASCII,
)
# An incident's summary is quoted in the status, and in the reason for an exit. diagnosis.py has these words.
_EXCEPTION_TEXT = re.compile(r"((?:failed|out of step with its peers): \w+: ).+", re.DOTALL)
_SECRET_FORMS = (
    re.compile(r"(://)[^\s/]*(?=@)"),
    re.compile(r"(://[^\s?#]*[?#])\S+"),
    re.compile(r"(\bBearer )\S+"),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{8,})"),
    re.compile(r"(cannot read [^:\n]*key_file )[^:\n]+"),  # the key itself may have been written in place of its file
)
_SECRET_NAME = re.compile(r".*(KEY|TOKEN|SECRET|PASSWORD)", re.IGNORECASE)
_SHORTEST_UNMISTAKABLE = 8  # a shorter secret may also be part of an innocent word


class Redactor:
    def __init__(self, config: Config | None, given_key: str | None) -> None:
        secrets = {given_key, *_secret_values(os.environ.items())}
        if config:
            secrets |= {config.server.api_key, *(key.key for key in config.key)}
            for worker in config.worker:
                secrets.update(_secret_values(worker.env.items()))
        longest_first = sorted((secret.strip() for secret in secrets if secret), key=len, reverse=True)
        self._secrets = [_pattern(secret) for secret in longest_first if secret]

    def incident(self, incident: Json) -> Any:
        """Fields of a later release are dropped, since nothing is known of what they hold."""
        shown = {name: incident[name] for name in _KNOWN_FIELDS if name in incident}
        if shown.get("run"):
            shown["run"] = {name: shown["run"].get(name) for name in _RUN_FIELDS}
        if _has_seen_no_request(incident):
            return self._walk(shown, keeps_exception_text=True)
        shown["stack"] = _places(incident["stack"])
        shown["log_tail"] = [HIDDEN] if incident["log_tail"] else []
        shown["evidence"] = [line for line in incident["evidence"] if not line.startswith("ready_url: ")]
        return self.data(shown)

    def status(self, status: Json) -> Json:
        return {**self.data({**status, "incidents": []}), "incidents": list(map(self.incident, status["incidents"]))}

    def settings(self, config: Config) -> Json:
        settings: Json = self.data(config.without_secrets())
        for model in settings["model"]:  # a template's variable may be a system prompt
            variables = model["template_kwargs"].items()
            model["template_kwargs"] = {name: each if isinstance(each, int) else HIDDEN for name, each in variables}
        return settings

    def data(self, value: Any) -> Any:
        """For any JSON value that holds no output of a process."""
        return self._walk(value, keeps_exception_text=False)

    def _walk(self, value: Any, *, keeps_exception_text: bool) -> Any:
        if isinstance(value, dict):
            return {name: self._walk(each, keeps_exception_text=keeps_exception_text) for name, each in value.items()}
        if isinstance(value, list):
            return [self._walk(each, keeps_exception_text=keeps_exception_text) for each in value]
        if not isinstance(value, str):
            return value
        if not keeps_exception_text:
            value = _EXCEPTION_TEXT.sub(rf"\1{HIDDEN}", value)
        for secret in self._secrets:
            value = secret.sub(HIDDEN, value)
        for form in _SECRET_FORMS:
            value = form.sub(rf"\1{HIDDEN}", value)
        return value


def _has_seen_no_request(incident: Json) -> bool:
    if incident["process"] == "shard":
        return incident["phase"] in [phase.label for phase in Phase if phase != Phase.SERVING]
    return incident["process"] in _NEVER_SEE_REQUESTS


def _places(stack: str) -> str:
    return "\n".join(match[0] for match in map(_PLACE.match, stack.splitlines()) if match)


def _secret_values(variables: Iterable[tuple[str, str]]) -> list[str]:
    return [value for name, value in variables if _SECRET_NAME.fullmatch(name) and len(value) >= _SHORTEST_UNMISTAKABLE]


def _pattern(secret: str) -> re.Pattern[str]:
    if len(secret) >= _SHORTEST_UNMISTAKABLE:
        return re.compile(re.escape(secret))
    return re.compile(rf"(?<!\w){re.escape(secret)}(?!\w)")
