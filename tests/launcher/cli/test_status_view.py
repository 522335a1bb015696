"""`launcher status` for states that are hard to hold still."""

import io

from rich.console import Console

from launcher.cli.status_view import render
from launcher.records import as_dict
from shard_proto.v1.inference_pb2 import Status

GPU = "GPU-1a2b3c4d-0000-1111-2222-333344445555"
SHARD = {"rank": 0, "pid": 4194301, "device": GPU, "phase": "serving", "attention": "triton", "memory_bytes": 2 * 10**9}
BUSY = {
    "state": "degraded",
    "replicas": [{"id": 0, "state": "draining", "shards": [SHARD]}, {"id": 1, "state": "drained"}],
    "devices": [
        {"id": GPU, "name": "L4", "state": "in_use", "memory_used": 20 * 10**9, "memory_total": 24 * 10**9},
        {"id": "GPU-1", "name": "L4", "state": "retired", "detail": "Xid 79", "utilization": 0, "temperature": 41},
    ],
    "commands": [
        {"action": "drain", "replica": 1, "state": "done"},
        {"action": "restart", "replica": 0, "state": "running", "detail": "2 requests are left"},
    ],
}


def shown(status, width=120):
    console = Console(file=io.StringIO(), width=width)
    console.print(render(as_dict(Status(model="chat", router_pid=2, **status)), width))
    return console.file.getvalue()


def test_devices_memory_drained_replicas_and_running_commands():
    lines = [" ".join(line.split()) for line in shown(BUSY).splitlines()]
    assert "0 draining 0 0 4194301 GPU-1a2b3c4d serving 2.0 GB triton" in lines
    assert "GPU-1a2b3c4d in use 20.0 GB of 24.0 GB L4" in lines
    assert "GPU-1 retired 0% 41 C L4 Xid 79" in lines
    assert "replica 1 is drained; `launcher resume 1` puts it back" in lines
    assert [line for line in lines if "under way" in line] == ["restart of replica 0 is under way: 2 requests are left"]


def test_a_narrow_terminal_cuts_no_value():
    text = " ".join(shown(BUSY, width=30).split())
    assert "replica 0: state draining, restarts 0, rank 0, pid 4194301, device GPU-1a2b3c4d" in text


def test_text_from_the_server_cannot_steer_the_terminal():
    text = shown({"state": "ready", "devices": [{"id": "cpu", "name": "[red]a\x1b[2J", "state": "in_use"}]})
    assert "[red]a\\x1b[2J" in text
