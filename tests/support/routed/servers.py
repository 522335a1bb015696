"""Servers with routed workers."""

import json
import os
import signal
import sys
from pathlib import Path

import openai

from tests.support.server import free_port

STAND_IN = Path(__file__).with_name("stand_in.py")


def worker_table(name="speech", port=None, prefix="", **keys):
    """It serves the model NAME-1. A key of None is left out."""
    port = port or free_port()
    address = f"http://127.0.0.1:{port}"
    command = [sys.executable, str(STAND_IN), name, str(port)]
    usual = {"command": command, "url": address + prefix, "ready_url": f"{address}/ready", "serves": [f"{name}-1"]}
    keys = {"name": name, **usual, **keys}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None]
    return "[[worker]]\n" + "".join(lines)


def worker(server, name="speech"):
    """Its entry in /status, or an empty one."""
    return next((each for each in server.status()["workers"] if each["name"] == name), {})


def signal_worker(server, number=signal.SIGKILL, name="speech"):
    pid = worker(server, name)["pid"]
    os.kill(pid, number)
    return pid


def notes(server, name="speech"):
    path = server.folder / f"{name}.notes"
    return path.read_text().splitlines() if path.exists() else []


def wait_note(server, note, count=1, name="speech"):
    server.wait(lambda: notes(server, name).count(note) >= count, f"the worker to note {note}")


def ask(server, do="echo", model="speech-1", path="/v1/audio/speech"):
    return server.http.post(server.url + path, params={"do": do}, json={"model": model})


def sdk(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def chat_stream(server, do="stream"):
    messages = [{"role": "user", "content": do}]
    with sdk(server) as client, client.chat.completions.create(model="speech-1", messages=messages, stream=True) as it:
        for chunk in it:
            yield chunk.choices[0].delta.content
