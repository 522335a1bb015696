"""How `launcher status` shows a server's status."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from launcher.logs.console import incident_block
from launcher.wording import printable

_STATE_STYLES = {"ready": "bold green", "failed": "bold red"}
_OTHER_STATE_STYLE = "bold yellow"
_INCIDENTS_SHOWN = 5


def render(report: dict[str, Any], width: int, *, explain_last_incident: bool = False) -> RenderableType:
    """`report` is the answer of the /status route, or else holds only the `error` that took its place."""
    if "error" in report:
        return _text(report["error"], "red")
    parts: list[RenderableType] = [_heading(report)]
    if report.get("installed_version", report["version"]) != report["version"]:
        installed = report["installed_version"] or "none"
        parts.append(
            _text(f"version {report['version']} runs, and {installed} is installed; restart to change", "yellow")
        )
    if report["detail"]:
        parts.append(_text(report["detail"]))
    for table in (_model_table(report), _shard_table(report), _worker_table(report)):
        if table.row_count:
            parts += ["", table]
    parts += _reload_and_remedy_lines(report)
    incidents = report["incidents"]
    parts += _incident_lines(incidents)
    if incidents and explain_last_incident:
        block = incident_block(incidents[-1], width)
        parts.append(block[1:])  # As a part of its own, it needs no newline before it.
    return Group(*parts)


def _heading(report: dict[str, Any]) -> Text:
    state = report["state"]
    style = _STATE_STYLES.get(state, _OTHER_STATE_STYLE)
    models = _models_to_list(report)
    serving = f"{len(models)} models" if len(models) > 1 else report["model"] or "workers"
    pids = f"launcher pid {report['launcher_pid']}, router pid {report['router_pid']}"
    return Text.assemble(_text(state, style), _text(f"  {serving}  ({pids})"))


def _models_to_list(report: dict[str, Any]) -> list[dict[str, Any]]:
    """None, if the heading says it all. An older server lists none."""
    models: list[dict[str, Any]] = report.get("models", [])
    return models if len(models) > 1 or any(model["state"] != report["state"] for model in models) else []


def _model_table(report: dict[str, Any]) -> Table:
    table = _table("model", "task", "state", "replicas")
    for model in _models_to_list(report):
        ids = [str(replica["id"]) for replica in report["replicas"] if replica["model"] == model["name"]]
        _add_row(table, model["name"], model["task"], model["state"], ", ".join(ids))
    return table


def _shard_table(report: dict[str, Any]) -> Table:
    table = _table("replica", "state", "restarts", "rank", "pid", "device", "phase", "back end")
    nodes = {replica["node"] for replica in report["replicas"]}
    for replica in report["replicas"]:
        name = str(replica["id"])
        if len(nodes) > 1 and replica["node"]:
            name += f" {replica['node']}"
        replica_cells = (name, replica["state"], replica["restarts"])
        if not replica["shards"]:
            _add_row(table, *replica_cells)
        for shard in replica["shards"]:
            _add_row(table, *replica_cells, *_shard_cells(shard))
    for spare in report["spares"]:
        _add_row(table, "spare", "", "", *_shard_cells(spare))
    return table


def _shard_cells(shard: dict[str, Any]) -> tuple[object, ...]:
    phase = shard.get("phase", "")
    if shard.get("progress"):
        phase += f" {shard['progress']:.0%}"
    backend = shard.get("attention")
    if backend == "cpu":
        backend = f"cpu ({shard['cpu_isa']})"
    return shard.get("rank"), shard.get("pid"), shard.get("device"), phase, backend


def _worker_table(report: dict[str, Any]) -> Table:
    table = _table("worker", "state", "restarts", "pid")
    for worker in report["workers"]:
        _add_row(table, worker["name"], worker["state"], worker["restarts"], worker["pid"] or "")
    return table


def _reload_and_remedy_lines(report: dict[str, Any]) -> Iterator[Text]:
    reload = report["reload"]
    if reload:
        detail = f": {reload['detail']}" if reload["detail"] else ""
        yield _text(f"\nreload {reload['state']}{detail}")
    for remedy in report["remedies"]:
        whose = f" for {remedy['model']}" if remedy.get("model") and len(report["models"]) > 1 else ""
        yield _text(f"\nremedy{whose}: {remedy['setting']} = {remedy['value']}, after {remedy['reason']}", "yellow")


def _incident_lines(incidents: list[dict[str, Any]]) -> Iterator[Text]:
    yield _text("\nlatest incidents" if incidents else "\nno incidents", "bold")
    for incident in incidents[-_INCIDENTS_SHOWN:]:
        yield _text(f"{incident['time']}  {incident['summary']}; {incident['action']}")


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)


def _add_row(table: Table, *values: object) -> None:
    cells = ["" if value is None else str(value) for value in values]
    table.add_row(*map(_text, cells))


def _text(text: str, style: str = "") -> Text:
    """All that the server sent passes through here, so none of it is taken for markup or for a terminal's codes."""
    return Text(printable(text), style)
