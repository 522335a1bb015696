"""A stand-in for someone else's OpenAI-compatible server. Run it with a name and a port, in a test's folder.

A request's `do` parameter, or its last message, says how to behave. It prints what happens, and waits for files.
"""

import asyncio
import gzip
import hashlib
import json
import os
import sys
import time
from pathlib import Path
from urllib.parse import parse_qsl

import uvicorn

NAME, PORT = sys.argv[1:3]
EVENTS = {"content-type": "text/event-stream"}
BINARY = bytes(range(256)) * 4096


def note(what):
    with open(f"{NAME}.notes", "a") as notes:
        notes.write(f"{what}\n")


async def wait_for(name):
    while not os.path.exists(name):  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.01)


def chunk(text):
    choice = {"index": 0, "delta": {"content": text}}
    return f"data: {json.dumps({'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n".encode()


async def answer(scope, body, send):
    async def head(status=200, headers=None):
        pairs = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})

    async def part(data):
        await send({"type": "http.response.body", "body": data, "more_body": True})

    async def whole(data, status=200, headers=None):
        await head(status, {"content-length": str(len(data)), **(headers or {})})
        await send({"type": "http.response.body", "body": data})

    query = dict(parse_qsl(scope["query_string"].decode()))
    is_chat = scope["path"].endswith("/chat/completions") and "do" not in query
    do = json.loads(body)["messages"][-1]["content"] if is_chat else query.get("do", "echo")
    note(do)
    if do == "crash":
        os._exit(1)
    if do == "hold":
        await wait_for("go")

    if do in ("stream", "head first"):
        await head(headers=EVENTS)
        if do == "stream":
            await part(chunk("one"))
        await wait_for("go")
        await part(chunk("two"))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
    elif do == "half":
        await head(headers={"content-length": "8"})
        await part(b"half")
        await wait_for("go")
    elif do == "flood":
        await head()
        for _ in range(1024):
            await part(BINARY)
            await asyncio.sleep(0)
        note("flooded")
        await send({"type": "http.response.body"})
    elif do == "gzip":
        headers = {"content-encoding": "gzip", "retry-after": "7", "access-control-allow-origin": "*"}
        await whole(gzip.compress(BINARY, mtime=0), 418, {**headers, "connection": "x-private", "x-private": "1"})
    elif do == "redirect":
        await whole(b"", 307, {"location": f"http://127.0.0.1:{PORT}{query['to']}"})
    else:
        seen = {
            "text": NAME,
            "pid": os.getpid(),
            "method": scope["method"],
            "target": (scope["raw_path"] + b"?" + scope["query_string"]).decode().removesuffix("?"),
            "headers": {name.decode(): value.decode() for name, value in scope["headers"]},
            "size": len(body),
            "digest": hashlib.sha256(body).hexdigest(),
        }
        await whole(json.dumps(seen).encode(), headers={"content-type": "application/json"})


async def app(scope, receive, send):
    if scope["path"] == "/ready":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})
        return
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            break
    answering = asyncio.ensure_future(answer(scope, body, send))
    await receive()
    if answering.cancel():
        note("cancelled")


while Path(f"{NAME}.waits").exists():
    time.sleep(0.01)
uvicorn.run(app, port=int(PORT), lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=0)
