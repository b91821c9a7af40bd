"""A server on the loopback address that stands in for the Hugging Face hub and for the host of the CORE tasks."""

import hashlib
import json
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "0" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # bytes, by the path of their URL
        self.mishaps = []  # each fetch of a file takes the next: 429, 500, "truncate", "stall" or "garble"
        self.fetches = Counter()  # by path
        self.starts = []  # the first byte that each fetch asked for
        self.refusals = []  # each request of any kind takes the next, as the headers of a 429
        self.is_mirror = False  # if so it gives no checksum, and an ETag that only looks like one
        self.listings = 0  # requests for what a repository holds

    def publish(self, repository, folder):
        for path in folder.iterdir():
            for revision in ("main", COMMIT):
                self.files[f"/{repository}/resolve/{revision}/{path.name}"] = path.read_bytes()

    def stand_in(self, monkeypatch):
        """For the hub's client in this process, which read HF_ENDPOINT when it was imported."""
        monkeypatch.setenv("HF_ENDPOINT", self.url)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.refusals:
            self.send_refusal()
            return
        body = self.server.files.get(self.path, b"")
        self.send_headers(200 if body else 404, body, len(body))

    def do_GET(self):
        if self.server.refusals:
            self.send_refusal()
        elif self.path.startswith("/api/models/"):
            self.send_listing()
        else:
            self.send_file()

    def send_refusal(self):
        self.send_response(429)
        for name, value in {"Content-Length": 0, **self.server.refusals.pop(0)}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_headers(self, status, body, length):
        self.send_response(status)
        self.send_header("Content-Length", length)
        self.send_header("ETag", f'"{hashlib.sha3_256(body).hexdigest()}"')
        if not self.server.is_mirror:
            self.send_header("X-Linked-Etag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "")
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def send_listing(self):
        self.server.listings += 1
        repository = "/".join(self.path.partition("?")[0].split("/")[3:5])
        files = {path: body for path, body in self.server.files.items() if path.startswith(f"/{repository}/")}
        sizes = {path.rpartition("/")[2]: len(body) for path, body in files.items()}
        if not sizes:
            self.send_headers(404, b"", 0)
            return
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()]
        else:
            listing = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in sizes]}
        body = json.dumps(listing).encode()
        self.send_headers(200, body, len(body))
        self.wfile.write(body)

    def send_file(self):
        """From the start of the range that is asked for, and with the next mishap."""
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.server.fetches[self.path] += 1
        self.server.starts.append(start)
        body = self.server.files.get(self.path)
        if not body:
            self.send_headers(404, b"", 0)
            return
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if mishap in (429, 500):
            self.send_headers(mishap, b"", 0)
            return
        rest = body[start:]
        self.send_headers(206 if start else 200, body, len(rest))
        if mishap == "stall":
            time.sleep(1.5)
        elif mishap == "truncate":
            self.wfile.write(rest[: len(rest) // 2])
        elif mishap == "garble":
            self.wfile.write(rest[::-1])
        else:
            self.wfile.write(rest)

    def log_message(self, *args):
        pass
