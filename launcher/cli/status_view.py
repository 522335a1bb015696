"""How `launcher status` shows a server's status. An older server's lacks some of the fields."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.text import Text

from launcher.logs.console import incident_block
from launcher.wording import printable, size

_STATE_STYLES = {"ready": "bold green", "failed": "bold red"}
_OTHER_STATE_STYLE = "bold yellow"
_INCIDENTS_SHOWN = 5
_PROSE_WIDTH = 120  # where no terminal sets one
_GAP = "  "
_GPU_UUID = re.compile(r"(GPU-[0-9a-f]{8})-[0-9a-f-]{27}")

_Row = dict[str, object]
"""A cell under each heading. A column whose cells are all None or empty is left out."""


def render(report: dict[str, Any], width: int | None, *, explain_last_incident: bool = False) -> RenderableType:
    """`report` is the answer of the /status route, or else holds only the `error` that took its place.

    `width` is the terminal's, and None for a file or a pipe.
    """
    if "error" in report:
        return _text(report["error"], "red")
    parts: list[RenderableType] = list(_heading_lines(report))
    for rows in (_model_rows(report), _shard_rows(report), _worker_rows(report), _device_rows(report)):
        parts += _table(list(rows), width)
    notices = [*_command_lines(report), *_remedy_lines(report)]
    if notices:
        parts += ["", *notices]
    incidents = report["incidents"]
    parts += _incident_lines(incidents)
    if incidents and explain_last_incident:
        block = incident_block(incidents[-1], width or _PROSE_WIDTH)
        parts.append(block[1:])  # As a part of its own, it needs no newline before it.
    return Group(*parts)


def _heading_lines(report: dict[str, Any]) -> Iterator[Text]:
    state = report["state"]
    style = _STATE_STYLES.get(state, _OTHER_STATE_STYLE)
    models = _models_to_list(report)
    serving = f"{len(models)} models" if len(models) > 1 else report["model"] or "workers"
    pids = f"launcher pid {report['launcher_pid']}, router pid {report['router_pid']}"
    yield Text.assemble(_text(state, style), _text(f"  {serving}  ({pids})"))
    if report.get("installed_version", report["version"]) != report["version"]:
        installed = report["installed_version"] or "none"
        yield _text(f"version {report['version']} runs, and {installed} is installed; restart to change", "yellow")
    if report["detail"]:  # It has the progress of a download too.
        yield _text(report["detail"])


def _models_to_list(report: dict[str, Any]) -> list[dict[str, Any]]:
    """None, if the heading says it all."""
    models: list[dict[str, Any]] = report.get("models", [])
    return models if len(models) > 1 or any(model["state"] != report["state"] for model in models) else []


def _model_rows(report: dict[str, Any]) -> Iterator[_Row]:
    for model in _models_to_list(report):
        ids = [str(replica["id"]) for replica in report["replicas"] if replica["model"] == model["name"]]
        yield {
            "model": model["name"],
            "task": model["task"],
            "state": model["state"],
            "replicas": ", ".join(ids),
            "detail": model["detail"],
        }


def _shard_rows(report: dict[str, Any]) -> Iterator[_Row]:
    nodes = {replica["node"] for replica in report["replicas"]}
    for replica in report["replicas"]:
        node = replica["node"] if len(nodes) > 1 else None
        cells = {"replica": replica["id"], "node": node, "state": replica["state"], "restarts": replica["restarts"]}
        for shard in replica["shards"] or [{}]:
            yield cells | _shard_cells(shard)
    for spare in report["spares"]:
        yield {"replica": "spare", **_shard_cells(spare)}


def _shard_cells(shard: dict[str, Any]) -> _Row:
    phase = shard.get("phase", "")
    if shard.get("progress"):
        phase += f" {shard['progress']:.0%}"
    backend = shard.get("attention")
    if backend == "cpu":
        backend = f"cpu ({shard['cpu_isa']})"
    return {
        "rank": shard.get("rank"),
        "pid": shard.get("pid"),
        "device": _short(shard.get("device") or ""),
        "phase": phase,
        "RAM": size(shard["memory_bytes"]) if shard.get("memory_bytes") else None,
        "back end": backend,
    }


def _short(device: str) -> str:
    """The first group of a UUID tells cards apart, and CUDA_VISIBLE_DEVICES takes it too."""
    return _GPU_UUID.sub(r"\1", device)


def _worker_rows(report: dict[str, Any]) -> Iterator[_Row]:
    for worker in report["workers"]:
        yield {"worker": worker["name"], "state": worker["state"], "restarts": worker["restarts"], "pid": worker["pid"]}


def _device_rows(report: dict[str, Any]) -> Iterator[_Row]:
    for device in report.get("devices", []):
        used = device["memory_used"]
        total = device["memory_total"]
        yield {
            "device": _short(device["id"]),
            "state": device["state"].replace("_", " "),
            "memory": None if None in (used, total) else f"{size(used)} of {size(total)}",
            "busy": None if device["utilization"] is None else f"{device['utilization']:.0%}",
            "temperature": None if device["temperature"] is None else f"{device['temperature']:.0f} C",
            "name": device["name"],
            "detail": device["detail"],
        }


def _command_lines(report: dict[str, Any]) -> Iterator[Text]:
    for replica in report["replicas"]:
        if replica["state"] == "drained":
            yield _text(f"replica {replica['id']} is drained; `launcher resume {replica['id']}` puts it back", "yellow")
    for command in report.get("commands", []):
        if command["state"] == "running" and command["action"] != "reload":  # A reload has its own line.
            yield _text(_with_detail(f"{command['action']} of replica {command['replica']} is under way", command))
    if reload := report["reload"]:
        yield _text(_with_detail(f"reload {reload['state']}", reload), "red" if reload["state"] == "failed" else "")


def _with_detail(text: str, subject: dict[str, Any]) -> str:
    return f"{text}: {subject['detail']}" if subject["detail"] else text


def _remedy_lines(report: dict[str, Any]) -> Iterator[Text]:
    for remedy in report["remedies"]:
        whose = f" for {remedy['model']}" if remedy.get("model") and len(report["models"]) > 1 else ""
        yield _text(f"remedy{whose}: {remedy['setting']} = {remedy['value']}, after {remedy['reason']}", "yellow")


def _incident_lines(incidents: list[dict[str, Any]]) -> Iterator[Text]:
    yield _text("\nlatest incidents" if incidents else "\nno incidents since the start", "bold")
    for incident in incidents[-_INCIDENTS_SHOWN:]:
        yield _text(f"{incident['time']}  {incident['summary']}; {incident['action']}")


def _table(rows: Sequence[_Row], width: int | None) -> Iterator[Text]:
    """No cell is ever cut, since half a pid is worse than none. A table that does not fit becomes a list."""
    if not rows:
        return
    yield Text()
    filled = [{key: printable(str(value)) for key, value in row.items() if value not in (None, "")} for row in rows]
    headings = dict.fromkeys(key for row in rows for key in row if any(key in each for each in filled))
    widths = {key: max(cell_len(text) for text in (key, *(row.get(key, "") for row in filled))) for key in headings}
    lines = [
        _GAP.join(set_cell_size(row.get(key, ""), widths[key]) for key in headings).rstrip()
        for row in ({key: key for key in headings}, *filled)
    ]
    if width is None or max(map(cell_len, lines)) <= width:
        yield Text(lines[0], "bold")
        yield from map(Text, lines[1:])
        return
    for row in filled:
        subject, *facts = (f"{key} {text}" for key, text in row.items())
        yield Text.assemble((subject, "bold"), f": {', '.join(facts)}")


def _text(text: str, style: str = "") -> Text:
    """None of what the server sent may be taken for markup, or for a terminal's codes."""
    return Text(printable(text), style)
