"""What the history's files hold: one JSON object each, with `version`, `run` and, but for a run's mark, `incident`.

A field may be added at any time, since readers pass on what they do not know and nothing rewrites a file. Any other
change needs a new VERSION, and must go on reading the old ones. tests/launcher/history/fixtures/ has a folder for each.
"""

import json
from typing import Any

from google.protobuf import json_format
from pydantic import BaseModel, ConfigDict

from launcher.records import as_dict
from shard_proto.v1.inference_pb2 import Incident

VERSION = 1
MAX_FILE_BYTES = 128 << 10

Json = dict[str, Any]

_SHORTEST_FIELD = 256  # characters


class Run(BaseModel):
    """One launcher, from its start to its exit."""

    model_config = ConfigDict(extra="allow", frozen=True)

    id: str
    started: str = ""
    version: str = ""  # of shardkeeper
    host: str = ""
    boot_id: str = ""
    pid: int = 0
    http_port: int | None = None  # as configured
    models: list[str] = []


class Damaged(Exception):
    """No release has written this file as it is."""


class TooNew(Exception):
    """A later release has written this file, in a format of its own."""


def encode(run: Run, incident: Json | None = None) -> bytes:
    """An incident that is too large loses the middle of its longest fields."""
    contents: Json = {"version": VERSION, "run": run.model_dump()}
    if incident is None:
        return to_json(contents) + b"\n"
    limit = MAX_FILE_BYTES
    while True:
        contents["incident"] = {name: _shortened(value, limit) for name, value in incident.items()}
        data = to_json(contents) + b"\n"
        if len(data) <= MAX_FILE_BYTES or limit <= _SHORTEST_FIELD:
            return data
        limit = limit * 3 // 4


def decode_run(data: bytes) -> Run:
    return _parse(data)[0]


def decode_incident(data: bytes) -> Json:
    """Gives every field of `Incident`, any others that the file has there, and `run`."""
    run, contents = _parse(data)
    return {**complete_incident(contents.get("incident")), "run": run.model_dump()}


def complete_incident(given: object) -> Json:
    """Checks the fields that this release knows, and fills in those that an earlier one lacked."""
    if not isinstance(given, dict):
        raise Damaged
    try:
        known = json_format.ParseDict(given, Incident(), ignore_unknown_fields=True)
    except json_format.ParseError:
        raise Damaged from None
    return {**given, **as_dict(known)}


def to_json(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False).encode()


def _parse(data: bytes) -> tuple[Run, Json]:
    try:
        contents = json.loads(data)
        if contents["version"] > VERSION:
            raise TooNew
        to_json(contents)  # Python reads numbers that JSON cannot hold
        return Run.model_validate(contents["run"]), contents
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Damaged from None


def _shortened(value: Any, limit: int) -> Any:
    if isinstance(value, list):
        text = "\n".join(value)
        return _shortened(text, limit).split("\n") if len(text) > limit else value
    if not isinstance(value, str) or len(value) <= limit:
        return value
    kept = limit // 2
    return f"{value[:kept]} [{len(value) - 2 * kept:,} characters left out] {value[-kept:]}"
