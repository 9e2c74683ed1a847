"""The real hub client against a server on loopback, whose repositories are folders."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.numpy import load_file

from tests.helpers.mtp_heads import random_head
from tests.helpers.paddle_checkpoints import (
    copy_config,
    paddle_state,
    save_ranks,
    save_shards,
    save_whole,
)

COMMIT = "1" * 40
MISSING_COMMIT = "2" * 40  # named in the metadata of a mirror that lags behind and lacks it
SCRIPT = """
import sys
from tandem.core.config import EngineConfig
from tandem.engine.engine_spec import resolve_spec

for name in sys.argv[1:]:
    config = EngineConfig(model=f"some/{name}", speculative="mtp" if name == "head" else None)
    spec = resolve_spec(config, "cpu")
    print(spec.weights.digest(), bool(spec.head))
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, rest = re.match(r"(?:/api/models)?/some/(\w+)([^?]*)", self.path).groups()
        folder = self.server.root / repo
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if MISSING_COMMIT in rest:
            return self.refuse("RevisionNotFound")
        if rest.startswith("/resolve/") and rest.split("/", 3)[3] not in files:
            return self.refuse("EntryNotFound")
        if rest.startswith("/resolve/"):
            body = files[name := rest.split("/", 3)[3]].read_bytes()
            if self.command == "GET":
                self.server.sent.append(f"{repo}/{name}")
        elif rest.startswith("/tree/"):
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": p.stat().st_size,
                    "oid": etag(p.read_bytes()),
                }
                for name, p in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            commit = COMMIT if COMMIT in rest or not self.server.lags else MISSING_COMMIT
            body = json.dumps({"id": f"some/{repo}", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", etag(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return None

    do_HEAD = do_GET

    def refuse(self, code):
        self.send_response(404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", 0)
        self.end_headers()

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def hub(folder, lags=False):
    """Serves folder/repos. Gives the server, and a way to load models through it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.sent, server.lags = folder / "repos", [], lags
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "cache")}

        def load(*names, **more):
            command, env = [sys.executable, "-c", SCRIPT, *names], os.environ | settings | more
            run = subprocess.run(command, env=env, text=True, capture_output=True)
            if run.returncode:
                raise RuntimeError(run.stderr.splitlines()[-1])
            return run.stdout.split()

        try:
            yield server, load
        finally:
            server.shutdown()


def test_a_mirror_whose_record_names_a_commit_that_it_lacks(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "repos/model")
    (tmp_path / "repos/empty").mkdir()
    with hub(tmp_path, lags=True) as (server, load):
        first = load("model")
        assert "model/model.safetensors" in server.sent
        with pytest.raises(RuntimeError, match=r"some/empty has no config\.json"):
            load("empty")
    assert load("model") == first  # the mirror is down


def test_each_kind_of_repository_is_fetched_once_and_in_one_format(tiny_llama, tmp_path):
    weights, root = load_file(tiny_llama / "model.safetensors"), tmp_path / "repos"
    state = paddle_state(weights)
    save_whole(copy_config(tiny_llama, root / "whole"), state)
    save_shards(copy_config(tiny_llama, root / "shards"), state, "pdparams")
    save_ranks(copy_config(tiny_llama, root / "ranks"), weights, 2)
    for name in ("head", "plain"):
        save_shards(copy_config(tiny_llama, root / name), state)
        save_whole(root / name, state)
        head = paddle_state(random_head(tiny_llama))
        save_shards(copy_config(tiny_llama, root / name / "mtp"), head, count=1)
    repos = ["whole", "shards", "ranks", "plain", "head"]

    with hub(tmp_path) as (server, load):
        first = load(*repos)
        next((tmp_path / "cache").glob("*ranks/snapshots/*/*tp01*")).unlink()  # interrupted
        assert load("ranks") == first[:2]
    assert len(set(first[::2])) == 1
    assert first[1::2] == ["False"] * 4 + ["True"]
    assert load(*repos, HF_HUB_OFFLINE="1") == first
    sent = [name for name in server.sent if not name.endswith(".json")]
    assert len(sent) == len(set(sent)) == 1 + 3 + 2 + 3 + 4
    assert [name for name in sent if "/mtp/" in name] == [
        "head/mtp/model-00001-of-00001.safetensors"
    ]
