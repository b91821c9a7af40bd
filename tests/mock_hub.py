"""A server on this machine that stands in for the Hugging Face hub and for the host of the CORE tasks."""

import hashlib
import json
import time
from http.server import BaseHTTPRequestHandler


class Files(BaseHTTPRequestHandler):
    """Serves `server.files`, like the hub. Each fetch first takes the next of `server.mishaps`."""

    def begin(self, status, body, length):
        self.send_response(status)
        self.send_header("Content-Length", length)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_HEAD(self):
        body = self.server.files.get(self.path, b"")
        self.begin(200 if body else 404, body, len(body))

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            names = {path.rpartition("/")[2]: len(body) for path, body in self.server.files.items()}
            tree = [{"type": "file", "path": name, "size": size, "oid": "0" * 40} for name, size in names.items()]
            info = {"id": "someone/model", "sha": "0" * 40, "siblings": [{"rfilename": name} for name in names]}
            body = json.dumps(tree if "/tree/" in self.path else info).encode()
            self.begin(200, body, len(body))
            return self.wfile.write(body)
        body, start = self.server.files.get(self.path, b""), int(self.headers.get("Range", "bytes=0-")[6:-1])
        mishap = self.server.mishaps.pop(0) if self.server.mishaps and body else None
        self.server.fetches[self.path] += 1
        self.server.starts.append(start)
        if not body or mishap in (429, 500):
            return self.begin(mishap or 404, b"", 0)
        self.begin(206 if start else 200, body, len(body) - start)
        rest = body[start:]
        self.wfile.write({"truncate": rest[: len(rest) // 2], "stall": b"", "garble": rest[::-1], None: rest}[mishap])
        return time.sleep(1.5 * (mishap == "stall"))

    def log_message(self, *args):
        pass
