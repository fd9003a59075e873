"""A Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import os
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from forerun.errors import ForerunError
from forerun.models.hub import locate
from forerun.models.hub.cache import repository_folder, write_ref

NAME = "owner/tiny"
MAIN, TAGGED = "a" * 40, "b" * 40
INDEX = "model.safetensors.index.json"
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"eos_token": "."}',
    "chat_template.jinja": b"{{ messages }}",
    "chat_template.json": b'{"chat_template": "a"}',
    "processor_config.json": b'{"chat_template": "b"}',
}
SINGLE = SMALL | {"model.safetensors": b"w" * 20_000}
SHARDED = SMALL | {
    INDEX: b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}',
    "1.safetensors": b"1" * 30_000,
    "2.safetensors": b"2" * 40_000,
}
UNWANTED = dict.fromkeys(
    ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "old/config.json"], b"x"
)


class HubHandler(BaseHTTPRequestHandler):
    """The three routes of the hub that a download uses, for one repository."""

    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        if len(hub.requests) in hub.busy:
            return self.reply(*hub.busy[len(hub.requests)])
        route = path.removeprefix("/api/models").removeprefix("/")
        if not route.startswith(f"{NAME}/"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        verb, revision, *rest = route.removeprefix(f"{NAME}/").split("/", 2)
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        sizes = {file: len(content) for file, content in files.items()} | hub.claimed_sizes
        if verb == "revision":
            return self.reply(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())
        if verb == "tree":
            tree = [{"type": "file", "path": file, "size": size, "oid": MAIN} for file, size in sizes.items()]
            return self.reply(200, {}, json.dumps(tree).encode())
        [file] = rest
        if file in hub.failures:
            return self.reply(*hub.failures[file])
        if file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        # A download asks for the file's metadata first, and a look at its first bytes does not.
        if self.command == "HEAD":
            hub.asked.add(file)
        elif file in hub.asked:
            hub.asked.remove(file)
            hub.fetched.append(file)
        if hub.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(206, {}, files[file][int(asked[1]) : int(asked[2]) + 1])
        etag = hashlib.sha256(files[file]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": etag}, files[file], cut=file in hub.cut)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body := body[: len(body) // 2] if cut else body)
                self.server.sent += len(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits = {MAIN: SINGLE | UNWANTED, TAGGED: SHARDED | UNWANTED}
        self.branches = {"main": MAIN, "v1": TAGGED}
        self.claimed_sizes, self.failures = {}, {}
        self.busy = {}  # the replies to some requests, by their number from one
        self.ranges = True
        self.cut = set()  # the files whose connections break halfway
        self.requests, self.fetched, self.asked = [], [], set()
        self.sent = 0  # the bytes of the replies that were taken whole
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def cache_by_hand(name, files, commit=MAIN, ref="main"):
    """Lays the files out as the hub's client does, and gives the snapshot."""
    root = repository_folder(name)
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    (snapshot := root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (blob := root / "blobs" / hashlib.sha256(content).hexdigest()).write_bytes(content)
        (link := snapshot / file).parent.mkdir(exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (root / ".no_exist" / commit).mkdir(parents=True, exist_ok=True)
    for file in {"generation_config.json", "special_tokens_map.json", "chat_template.jinja"} - files.keys():
        (root / ".no_exist" / commit / file).touch()
    if ref:
        write_ref(name, ref, commit)
    return snapshot


def refusal(model, **options):
    with pytest.raises(ForerunError) as caught:
        locate(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
