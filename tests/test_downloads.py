"""The real download code, against a server on this machine."""

import hashlib
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import python

from nanochat import dataset
from nanochat.data import shards
from nanochat.errors import UserError
from nanochat.evals import bundle


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = self.server.files.get(self.path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
        self.send_header("X-Error-Code", "EntryNotFound" if body is None else "")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.server.fetches[self.path] += 1
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.files, server.fetches, server.url = {}, Counter(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_dataset_fetches_the_first_shards_and_the_last_once(server, tmp_path):
    names = ["shard_00000.parquet", "shard_00001.parquet", "shard_06542.parquet"]
    server.files = {f"/datasets/{dataset.REPOSITORY}/resolve/main/{name}": name.encode() for name in names}
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    python("-m", "nanochat.dataset", "-n", "2", env=env)
    assert [path.read_text() for path in shards.all_paths()] == names
    done = python("-m", "nanochat.dataset", "-n", "3", env=env, check=False)
    assert done.returncode == 1 and "Could not download shard_00002" in done.stderr and "Traceback" not in done.stderr
    assert [server.fetches[path] for path in server.files] == [1, 1, 1]


def test_climbmix_is_not_mixed_into_imported_text(small):
    with pytest.raises(SystemExit, match="holds imported text"):
        dataset.main(["-n", "1"])


def test_ranks_share_one_download_of_the_tasks(server, world_template, tmp_path, base, monkeypatch):
    monkeypatch.setattr(bundle, "URL", f"{server.url}/bundle.zip")
    shutil.make_archive(tmp_path / "bundle", "zip", world_template, "eval_bundle")
    whole = (tmp_path / "bundle.zip").read_bytes()
    server.files["/bundle.zip"] = whole[:-100]
    with pytest.raises(UserError, match="Could not download .* --eval-bundle"):
        bundle.open_bundle(None)
    assert not (base / "eval_bundle").exists()
    server.files["/bundle.zip"], server.fetches = whole, Counter()
    with ThreadPoolExecutor(4) as pool:
        bundles = list(pool.map(bundle.open_bundle, [None] * 4))
    assert server.fetches == {"/bundle.zip": 1} and all(len(each.tasks[0].read()) == 48 for each in bundles)
