"""A model hub on loopback, which can misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ERRORS = {"org/gated": (401, "GatedRepo"), "org/busy": (503, "")}


class MockHub(ThreadingHTTPServer):
    """Serves `files` as org/model. The next weight download hangs at byte `hold_at`, or breaks at `cut_at`."""

    daemon_threads = True

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.commit, self.requests = files, "a" * 40, []
        self.hold_at = self.cut_at = self.claimed_size = None
        self.corrupt, self.go = False, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def downloads(self):
        return [
            (path.rpartition("/")[2], start)
            for method, path, start in self.requests
            if method == "GET" and "/resolve/" in path
        ]

    def close(self):
        self.go.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a killed client


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        hub.requests.append((self.command, path, start))
        match = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(?:revision|resolve)/([^/]+)/?(.*))?", path)
        api, repository, revision, name = match.groups() if match else [None] * 4
        if repository != "org/model":
            status, code = _ERRORS.get(repository, (404, "RepoNotFound"))
            return self._answer(status, b"{}", {"X-Error-Code": code})
        if revision not in (None, "main", hub.commit):
            return self._answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if api:
            siblings = [{"rfilename": name} for name in hub.files]
            return self._answer(
                200, json.dumps({"id": repository, "sha": hub.commit, "siblings": siblings}).encode(), {}
            )
        content = hub.files[name]
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": hub.commit}
        if not name.endswith(".safetensors"):
            return self._answer(200, content, headers)
        if self.command == "HEAD":
            return self._answer(200, content, headers | {"X-Linked-Size": hub.claimed_size or len(content)})
        content = content[:-1] + bytes([content[-1] ^ 1]) if hub.corrupt else content
        stop, hub.cut_at, hub.hold_at, holding = hub.cut_at or hub.hold_at, None, None, hub.hold_at
        self._answer(206, content[start:stop], headers | {"Content-Length": len(content) - start})
        if holding:
            hub.go.wait()
        return None

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
