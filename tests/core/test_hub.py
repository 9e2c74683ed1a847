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
import torch
from safetensors.numpy import load_file, save_file

from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.registry import read_architecture
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.eagle3_heads import LAYER, add_eagle3, random_tensors
from tests.helpers.family_folders import save_family
from tests.helpers.mtp_heads import random_head
from tests.helpers.paddle_checkpoints import (
    copy_config,
    paddle_state,
    save_ranks,
    save_shards,
    save_whole,
)
from tests.helpers.tiny_models import edit_json

COMMIT = "1" * 40
TAG, TAGGED_COMMIT = "v1", "3" * 40  # its files are in the folder REPOSITORY@v1
MISSING_COMMIT = "2" * 40  # named in the metadata of a mirror that lags behind and lacks it
SCRIPT = """
import sys
from tandem.core.config import EngineConfig
from tandem.engine.spec_resolution import resolve_spec

for name in sys.argv[1:]:
    config = EngineConfig(model=f"some/{name}", speculative="mtp" if name == "head" else None)
    spec = resolve_spec(config, "cpu")
    print(spec.weights.digest(), bool(spec.head))
"""
REVISIONS_SCRIPT = """
import json, pickle, shutil, sys
from tandem.engine.reload import locate_checkpoint, spec_for
from tandem.core.config import EngineConfig
from tandem.engine.spec_resolution import resolve_spec

def resolve(**settings):
    config = EngineConfig(model="some/model", download_dir=sys.argv[1], **settings)
    return resolve_spec(config, "cpu")

def describe(spec):
    spec = pickle.loads(pickle.dumps(spec))
    return [spec.weights.digest(), spec.renderer().encode("<think><new>")[-1]]

spec = resolve(revision="v1")
seen = {"tagged": describe(spec), "main": describe(resolve())}
seen["own tokenizer at the tag"] = describe(resolve(tokenizer_revision="v1"))
for name in ("model", "other"):
    seen[f"woken as {name}"] = describe(spec_for(locate_checkpoint(f"some/{name}", spec), spec))
spec = resolve(revision="v1", tokenizer="some/words", tokenizer_revision="main")
shutil.rmtree(sys.argv[1])
seen["on another node"] = describe(spec)
print(json.dumps(seen))
"""
EAGLE3_SCRIPT = """
import json, pickle, sys
from tandem.core.config import EngineConfig
from tandem.engine.spec_resolution import resolve_spec

def digest(head):
    config = EngineConfig(model=sys.argv[1], speculative="eagle3", mtp_weights=head)
    return pickle.loads(pickle.dumps(resolve_spec(config, "cpu"))).head.digest()

print(json.dumps([*map(digest, sys.argv[2:])]))
"""
ERRORS_SCRIPT = """
import json, sys
from tandem.core.config import EngineConfig
from tandem.core.errors import TandemError
from tandem.engine.spec_resolution import resolve_spec

errors = []
for settings in map(json.loads, sys.argv[1:]):
    try:
        errors.append(repr(resolve_spec(EngineConfig(**settings), "cpu").weights))
    except TandemError as error:
        errors.append(str(error))
print(json.dumps(errors))
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, rest = re.match(r"(?:/api/models)?/some/(\w+)([^?]*)", self.path).groups()
        is_tagged = bool(re.match(f"/\\w+/({TAG}|{TAGGED_COMMIT})", rest))
        folder = self.server.root / (f"{repo}@{TAG}" if is_tagged else repo)
        own_commit = TAGGED_COMMIT if is_tagged else COMMIT
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if MISSING_COMMIT in rest or not folder.exists():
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
            commit = own_commit if own_commit in rest or not self.server.lags else MISSING_COMMIT
            body = json.dumps({"id": f"some/{repo}", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", etag(body))
        self.send_header("X-Repo-Commit", own_commit)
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

        def load(*names, script=SCRIPT, **more):
            command, env = [sys.executable, "-c", script, *names], os.environ | settings | more
            run = subprocess.run(command, env=env, text=True, capture_output=True)
            if run.returncode:
                raise RuntimeError(run.stderr.splitlines()[-1])
            return run.stdout.split() if script is SCRIPT else json.loads(run.stdout)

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


def test_an_eagle3_heads_pickle_is_fetched_only_for_lack_of_safetensors(tiny_llama, tmp_path):
    both, pickled = add_eagle3(tmp_path)["mtp_weights"], tmp_path / "repos/pickled"
    torch.save(random_tensors(LAYER, parts=2), both / "pytorch_model.bin")
    shutil.copytree(both, tmp_path / "repos/both")
    shutil.copytree(both, pickled, ignore=shutil.ignore_patterns("*.safetensors"))
    names = (tiny_llama, both, "some/both", "some/pickled")
    with hub(tmp_path) as (server, load):
        digests = load(*names, script=EAGLE3_SCRIPT)
    assert digests == digests[:1] * 3 == load(*names, script=EAGLE3_SCRIPT, HF_HUB_OFFLINE="1")
    sent = [name for name in server.sent if not name.endswith(".json")]
    assert sent == ["both/model.safetensors", "pickled/pytorch_model.bin"]


def test_a_revision_and_a_download_folder_hold_on_every_node_and_wake_up(tiny_llama, tmp_path):
    root, downloads = tmp_path / "repos", tmp_path / "downloads"
    main = add_tokenizer(shutil.copytree(tiny_llama, root / "model"))
    tagged = shutil.copytree(main, root / f"model@{TAG}")
    shutil.copytree(main, root / "other")
    weights = load_file(main / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, tagged / "model.safetensors")
    edit_json(tagged / "added_tokens.json", **{"<new>": 275})
    (words := root / "words").mkdir()
    edit_json(words / "vocab.json", **{text: index for index, text in enumerate("<thinkew>")})
    (words / "merges.txt").write_text("#version: 0.2\n")
    edit_json(words / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    old, new = (
        Checkpoint(folder, read_architecture(folder).weight_shapes()).digest()
        for folder in (tagged, main)
    )

    with hub(tmp_path) as (_, load):
        seen = load(str(downloads), script=REVISIONS_SCRIPT)
    assert seen["tagged"] == seen["woken as model"] == [old, 275]
    assert seen["main"][0] == new != old and seen["main"][1] != 275
    assert seen["own tokenizer at the tag"] == seen["woken as other"] == [new, 275]
    assert seen["on another node"] == [old, 8]
    assert list(downloads.glob("*model/snapshots/*/model.safetensors"))
    assert not list(tmp_path.glob("cache/models*"))


def test_a_repository_that_cannot_be_served_is_refused_before_its_weights(tiny_llama, tmp_path):
    root = tmp_path / "repos"
    for name in ("plain", "beside"):
        shutil.copytree(tiny_llama, root / name)
    (root / "alone").mkdir()
    for name in ("alone", "beside"):
        edit_json(root / name / "adapter_config.json", peft_type="LORA")
    (copy_config(tiny_llama, root / "pickled") / "pytorch_model.bin").write_bytes(b"PK")
    cases = [
        ({"model": "some/alone"}, "some/alone is a LoRA adapter.*name_or_path is empty"),
        ({"model": "some/beside"}, "some/beside is a LoRA adapter.*name_or_path is empty"),
        ({"model": "some/pickled"}, r"in pytorch_model\.bin.*hf download some/pickled"),
        ({"model": "some/plain", "revision": TAG}, "some/plain lacks the revision 'v1'"),
        ({"model": "some/plain", "tokenizer": "some/alone"}, "--tokenizer: some/alone has none"),
    ]
    with hub(tmp_path) as (server, load):
        errors = load(*(json.dumps(settings) for settings, _ in cases), script=ERRORS_SCRIPT)
    for error, (_, message) in zip(errors, cases, strict=True):
        assert re.search(message, error)
    assert all(name.endswith(".json") for name in server.sent)


def test_a_tokenizer_that_was_fetched_is_found_offline(tiny_llama, tmp_path):
    """Its repository lacks the files that are looked for first."""
    (words := tmp_path / "repos/words").mkdir(parents=True)
    (words / "vocab.json").write_text("{}")
    settings = json.dumps({"model": str(tiny_llama), "tokenizer": "some/words"})
    with hub(tmp_path) as (_, load):
        results = load(settings, script=ERRORS_SCRIPT)
    results += load(settings, script=ERRORS_SCRIPT, HF_HUB_OFFLINE="1")
    assert ["Checkpoint object" in result for result in results] == [True, True]


def test_a_tiktoken_vocabulary_is_fetched_and_its_code_is_not(tiny_llama, tmp_path):
    (kimi := tmp_path / "repos/kimi").mkdir(parents=True)
    (save_family(kimi, "kimi_k2") / "tokenization_kimi.py").write_text("raise SystemExit")
    settings = json.dumps({"model": str(tiny_llama), "tokenizer": "some/kimi"})
    with hub(tmp_path) as (server, load):
        [result] = load(settings, script=ERRORS_SCRIPT)
    assert "Checkpoint object" in result
    assert {*server.sent} == {"kimi/tiktoken.model", "kimi/tokenizer_config.json"}
