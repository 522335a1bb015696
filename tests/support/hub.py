"""A model hub on loopback, with a second host that stores its weights. Either can misbehave."""

import hashlib
import json
import re
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "org/model"
WEIGHTS = "model.safetensors"
CHUNK = 64 * 1024  # A download counts its bytes in chunks of this size.
RATE_LIMITED = {"RateLimit": '"api";r=0;t=6', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}

_OTHER_MODELS = {"org/gated": (401, "GatedRepo"), "org/busy": (503, "")}
_LISTING = re.compile(r"/api/models/(?P<model>[^/]+/[^/]+)(/revision/(?P<revision>.+))?")
_TREE = re.compile(r"/api/models/[^/]+/[^/]+/tree/.+")
_FILE = re.compile(r"/(?P<model>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_LARGE_FILES = (".safetensors", ".gguf")
_XET_CHUNK_BYTES = 64 * 1024


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@dataclass
class Request:
    method: str
    path: str
    first_byte: int


@dataclass
class Refusal:
    """Takes the place of the next `times` answers to requests that match `pattern`, as in "GET /storage/"."""

    pattern: str
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b"{}"
    times: float = float("inf")


class MockHub:
    """Serves `files` as org/model. As on the real hub, a request for weights is redirected to the storage host."""

    def __init__(self, files):
        self.files = files
        self.commit = "a" * 40
        self.requests = []
        self.refusals = []

        # These two apply to the next transfer of weights alone.
        self.hold_at = None  # It hangs at this byte, and breaks there once `let_go` is set.
        self.cut_at = None  # It breaks at this byte.
        self.let_go = threading.Event()

        self.hangs = False  # No request is answered until `let_go` is set.
        self.claimed_size = None
        self.corrupt = False
        self.etag_is_checksum = True
        self.listed_metadata = ("size", "sha256", "pointerSize")
        self.redirects = True
        self.omits_length_on = ()  # HTTP methods
        self.uses_xet = False

        self._hub = _Host(self)
        self._storage = _Host(self)
        self.url = self._hub.url
        self.storage_url = self._storage.url

    def downloads(self):
        """The name and first byte of each transfer."""
        return [
            (request.path.rpartition("/")[2], request.first_byte)
            for request in self.requests
            if request.method == "GET" and ("/resolve/" in request.path or "/storage/" in request.path)
        ]

    def weight_transfers(self):
        """The first byte of each transfer of the weights."""
        return [first_byte for name, first_byte in self.downloads() if name == WEIGHTS]

    def close_storage(self):
        self._storage.close()

    def close(self):
        self.let_go.set()
        self._hub.close()
        self._storage.close()


class _Host(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client has been killed.


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _xet_chunks(content):
    """Each chunk has a header: a version, its stored length, its compression (none) and its length."""
    chunks = []
    for start in range(0, len(content), _XET_CHUNK_BYTES):
        data = content[start : start + _XET_CHUNK_BYTES]
        chunks.append(struct.pack("<II", len(data) << 8, len(data) << 8) + data)
    return chunks


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub = self.server.hub
        path = self.path.partition("?")[0]
        self.first_byte = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        self.hub.requests.append(Request(self.command, path, self.first_byte))
        if self.hub.hangs:
            self.hub.let_go.wait()
        if refusal := self._next_refusal(path):
            self._answer(refusal.status, refusal.body, refusal.headers)
        elif path.startswith("/storage/"):
            self._send_weights(path.removeprefix("/storage/"), {})
        elif path.startswith("/xet/"):
            self._serve_xet(path)
        elif _TREE.fullmatch(path):
            self._serve_tree()
        elif match := _LISTING.fullmatch(path) or _FILE.fullmatch(path):
            self._serve_model(**match.groupdict())
        else:
            self._answer(404, b"{}", {})

    do_HEAD = do_GET

    def _next_refusal(self, path):
        for refusal in self.hub.refusals:
            if refusal.times > 0 and re.search(refusal.pattern, f"{self.command} {path}"):
                refusal.times -= 1
                return refusal
        return None

    def _serve_model(self, model, revision, name=None):
        if model != MODEL:
            status, code = _OTHER_MODELS.get(model, (404, "RepoNotFound"))
            self._answer(status, b"{}", {"X-Error-Code": code})
        elif revision not in (None, "main", self.hub.commit):
            self._answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif name is None:
            siblings = [self._listed_file(name) for name in self.hub.files]
            self._answer_json({"id": MODEL, "sha": self.hub.commit, "siblings": siblings})
        else:
            self._serve_file(name)

    def _serve_tree(self):
        """The listing that snapshot_download() asks for."""
        entries = []
        for name, content in self.hub.files.items():
            entries.append({"type": "file", "path": name, "size": len(content), "oid": _sha256(content)[:40]})
        self._answer_json(entries)

    def _listed_file(self, name):
        entry = {"rfilename": name}
        if "blobs=" in self.path and name.endswith(_LARGE_FILES) and self.hub.listed_metadata:
            content = self.hub.files[name]
            metadata = {"size": len(content), "sha256": _sha256(content), "pointerSize": 130}
            entry["size"] = len(content)
            entry["lfs"] = {key: metadata[key] for key in self.hub.listed_metadata}
        return entry

    def _serve_file(self, name):
        hub = self.hub
        content = hub.files[name]
        etag = _sha256(content if hub.etag_is_checksum else name.encode())
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": hub.commit}
        if not name.endswith(_LARGE_FILES):
            self._answer(200, content, headers)
        elif hub.redirects:
            headers["X-Linked-Etag"] = headers["ETag"]
            headers["X-Linked-Size"] = hub.claimed_size or len(content)
            headers["Location"] = f"{hub.storage_url}/storage/{name}?signature=secret"
            if hub.uses_xet:
                headers["X-Xet-Hash"] = etag
                headers["X-Xet-Refresh-Route"] = f"{hub.url}/xet/token"
            self._answer(302, b"", headers)
        elif self.command == "HEAD":
            self._answer(200, content, headers)
        else:
            self._send_weights(name, headers)

    def _send_weights(self, name, headers):
        hub = self.hub
        content = hub.files[name]
        if hub.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        holds = hub.hold_at is not None
        stop = hub.hold_at if holds else hub.cut_at
        hub.hold_at = None
        hub.cut_at = None
        headers["Content-Length"] = len(content) - self.first_byte
        if self.first_byte:
            headers["Content-Range"] = f"bytes {self.first_byte}-{len(content) - 1}/{len(content)}"
        self._answer(206 if self.first_byte else 200, content[self.first_byte : stop], headers)
        if holds:
            hub.let_go.wait()

    def _serve_xet(self, path):
        """The least of Xet's protocol that its client needs to fetch the weights as one block of chunks."""
        hub = self.hub
        content = hub.files[WEIGHTS]
        chunks = _xet_chunks(content)
        block = b"".join(chunks)
        if path == "/xet/token":
            headers = {
                "X-Xet-Cas-Url": f"{hub.storage_url}/xet",
                "X-Xet-Access-Token": "token",
                "X-Xet-Token-Expiration": int(time.time()) + 3600,
            }
            self._answer(200, b"{}", headers)
        elif path == "/xet/block":
            self._answer(206, block, {})
        elif not path.startswith("/xet/v1/reconstructions/"):
            self._answer(404, b"{}", {})
        elif self.first_byte >= len(content):
            self._answer(416, b"", {})
        else:
            block_hash = _sha256(block)
            chunk_range = {"start": 0, "end": len(chunks)}
            source = {
                "range": chunk_range,
                "url": f"{hub.storage_url}/xet/block",
                "url_range": {"start": 0, "end": len(block) - 1},
            }
            term = {"hash": block_hash, "unpacked_length": len(content), "range": chunk_range}
            self._answer_json({"offset_into_first_range": 0, "terms": [term], "fetch_info": {block_hash: [source]}})

    def _answer_json(self, content):
        self._answer(200, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def _answer(self, status, body, headers):
        headers = {"Content-Length": len(body)} | headers
        if self.command in self.hub.omits_length_on:
            del headers["Content-Length"]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
