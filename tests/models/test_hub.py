import errno
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import gguf_files

import forerun
from forerun.errors import ForerunError
from forerun.models.checkpoint import read_checkpoint
from forerun.models.gguf.locating import locate_gguf
from forerun.models.hub import locate, transformers_files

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
        if self.command == "GET":
            hub.fetched.append(file)
        etag = hashlib.sha256(files[file]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": etag}, files[file])

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits = {MAIN: SINGLE | UNWANTED, TAGGED: SHARDED | UNWANTED}
        self.branches = {"main": MAIN, "v1": TAGGED}
        self.claimed_sizes, self.failures = {}, {}
        self.requests, self.fetched = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for key, value in settings.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()  # The client reads the proxy settings when it is made.
    yield server
    huggingface_hub.close_session()
    server.stop()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def refusal(model, **options):
    with pytest.raises(ForerunError) as caught:
        locate(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_folder_is_returned_as_it_is_even_if_named_like_a_model(hub, tmp_path, monkeypatch):
    folder = tmp_path / NAME
    folder.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate(folder) == locate(str(folder)) == locate(f"~/{NAME}") == folder
    assert str(locate(NAME)) == NAME
    assert hub.requests == []


@pytest.mark.parametrize(("revision", "files"), [(None, SINGLE), ("v1", SHARDED), (TAGGED, SHARDED)])
def test_a_download_fetches_each_needed_file_once_and_the_next_call_asks_nothing(hub, revision, files):
    folder = locate(NAME, revision=revision)
    assert contents(folder) == files
    assert sorted(hub.fetched) == sorted(files)
    hub.requests.clear()
    assert locate(NAME, revision=revision, announce=pytest.fail, vet=pytest.fail) == folder
    assert hub.requests == []


def test_a_cached_model_is_found_without_importing_an_http_client(hub):
    folder = locate(NAME)
    script = f"import sys, forerun.models.hub as hub; print(hub.locate({NAME!r}), 'httpx2' in sys.modules)"
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": hub.url}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == f"{folder} False\n"


def test_a_cache_filled_file_by_file_needs_no_request(hub):
    for file in SINGLE:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.requests.clear()
    assert contents(locate(NAME)) == SINGLE
    assert hub.requests == []


def test_a_cache_filled_without_the_tokenizer_is_completed(hub):
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    assert contents(locate(NAME)) == SINGLE


@pytest.mark.parametrize("missing", SHARDED)
def test_a_missing_file_alone_is_fetched_again(hub, missing):
    (locate(NAME, revision="v1") / missing).resolve().unlink()
    hub.fetched.clear()
    assert contents(locate(NAME, revision="v1")) == SHARDED
    assert hub.fetched == [missing]


def test_an_interrupted_download_goes_on_and_announces_what_is_left(hub):
    hub.failures["2.safetensors"] = (410, {})
    assert f"Could not download {NAME} (Client error '410" in refusal(NAME, revision="v1")
    hub.failures.clear()
    messages = []
    assert contents(locate(NAME, revision="v1", announce=messages.append)) == SHARDED
    assert messages == [f"Downloading {NAME} (40 kB)"]


def test_the_config_is_vetted_and_the_size_announced_before_anything_else_moves(hub):
    events = []
    locate(
        NAME,
        vet=lambda folder: events.append(contents(folder)),
        announce=lambda message: events.append((message, list(hub.fetched))),
    )
    assert events == [{"config.json": SMALL["config.json"]}, (f"Downloading {NAME} (20 kB)", ["config.json"])]


def test_a_model_that_vet_refuses_is_not_downloaded(hub):
    def vet(folder):
        raise ForerunError("Unsupported.")

    assert refusal(NAME, vet=vet, announce=pytest.fail) == "Unsupported."
    assert hub.fetched == ["config.json"]


def test_a_branch_that_moves_during_a_download_does_not_mix_two_commits(hub):
    def move_branch(message):
        hub.commits[TAGGED] = SINGLE | {"model.safetensors": b"newer"}
        hub.branches["main"] = TAGGED

    assert contents(locate(NAME, announce=move_branch)) == SINGLE


@pytest.mark.parametrize(
    ("size", "text"), [(3_422_777_952, "3.4 GB"), (999_900_000, "1.0 GB"), (269_060_552, "269 MB")]
)
def test_the_size_is_announced_in_a_fitting_unit(hub, monkeypatch, size, text):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))
    hub.claimed_sizes["model.safetensors"] = size
    messages = []
    locate(NAME, announce=messages.append)
    assert messages == [f"Downloading {NAME} ({text})"]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(hub, monkeypatch, terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    locate(NAME)
    assert ("model.safetensors: 100%" in stderr.getvalue()) == terminal
    assert bool(stderr.getvalue()) == terminal


def test_an_unknown_repository_is_refused(hub):
    assert "owner/other is neither a folder nor a model on Hugging Face" in refusal("owner/other")


@pytest.mark.parametrize(
    ("failure", "cause"), [((401, {"X-Error-Code": "GatedRepo"}), "is gated"), ((403, {}), "HTTP 403")]
)
def test_a_closed_repository_says_how_to_log_in(hub, failure, cause):
    hub.failures["config.json"] = failure
    message = refusal(NAME)
    assert cause in message
    assert "hf auth login" in message


def test_an_unknown_revision_is_refused_though_another_is_cached(hub):
    locate(NAME)
    assert f"{NAME} has no revision 'v2'" in refusal(NAME, revision="v2")


def test_a_folder_takes_no_revision(hub, tmp_path):
    assert "leave the revision out" in refusal(tmp_path, revision="main")


@pytest.mark.parametrize("partly_cached", [False, True])
def test_without_a_network_an_uncached_model_is_refused_with_no_retries(hub, caplog, partly_cached):
    if partly_cached:
        (locate(NAME) / "model.safetensors").unlink()
    hub.stop()
    assert "not fully cached and Hugging Face cannot be reached" in refusal(NAME)
    assert "Retrying" not in caplog.text


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal(NAME)
    assert hub.requests == []


@pytest.mark.parametrize("name", ["", "two words", "a/b/c", "a\nb", "a\0b", "x" * 300, "owner--tiny"])
def test_a_malformed_name_is_refused_with_no_request(hub, name):
    locate(NAME)
    hub.requests.clear()
    assert "well-formed name" in refusal(name)
    assert hub.requests == []


def test_a_path_that_does_not_exist_is_not_looked_up(hub, tmp_path):
    for path in (
        "./gone",
        "../gone",
        "gone/",
        "~no-such-user/gone",
        str(tmp_path / "gone"),
        tmp_path / "gone",
    ):
        assert "There is no folder" in refusal(path)
    assert hub.requests == []


def test_a_file_is_not_a_model(hub, tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert "is a file, but not a GGUF one; give the folder" in refusal("model.safetensors")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (SMALL, "has no weights"),
        (SMALL | {"pytorch_model.bin": b"x"}, "only .bin weights"),
        ({"tiny-q4.gguf": b"x"}, "only .gguf weights"),
        ({"model.safetensors": b"x"}, "has no config.json"),
        (
            dict.fromkeys(["model.safetensors", "config.json", "tekken.json"], b"{}"),
            "Mistral's own tokenizer",
        ),
        (SMALL | {INDEX: SHARDED[INDEX]}, "lacks the shard 1.safetensors"),
        (SMALL | {INDEX: b'{"weight_map": {"a": "../w"}}'}, "not inside its folder"),
    ],
)
def test_a_repository_that_is_not_a_whole_model_is_refused_before_the_download(hub, files, cause):
    hub.commits[MAIN] = files
    assert cause in refusal(NAME, announce=pytest.fail)


def test_a_model_larger_than_the_free_space_is_refused_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5_000))
    assert "needs 20 kB, but the disk has 5 kB free" in refusal(NAME, announce=pytest.fail)


def test_a_disk_that_fills_during_the_download_is_named(hub, monkeypatch):
    def fill_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fill_disk)
    assert "disk is too full" in refusal(NAME)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").touch()
    assert f"Cannot write to {tmp_path / 'cache'}" in refusal(NAME)


@pytest.mark.real
def test_a_real_model_is_located_and_read():
    checkpoint = read_checkpoint(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    embedding = checkpoint.tensors["model.embed_tokens.weight"]
    assert (embedding.shape, embedding.dtype) == ((49152, 576), "BF16")
    assert checkpoint.end_token_ids == {2}


@pytest.mark.parametrize("with_code", [False, True])
def test_transformers_gets_other_tokenizers_pickled_weights_and_only_trusted_code(hub, with_code):
    wanted = SMALL | dict.fromkeys(["spiece.model", "vocab.json", "merges.txt", "pytorch_model.bin"], b"x")
    hub.commits[MAIN] = wanted | {"modeling.py": b"x", "tf_model.h5": b"x", "onnx/vocab.json": b"x"}
    folder = locate(NAME, files=transformers_files(with_code))
    assert contents(folder) == wanted | ({"modeling.py": b"x"} if with_code else {})
    hub.requests.clear()
    assert (locate(NAME, files=transformers_files(with_code)), hub.requests) == (folder, [])


PARTS = {f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf": b"8" * 1000 * part for part in (1, 2)}
GGUF = PARTS | {"tiny-Q4_K_M.gguf": b"4", "tiny-UD-Q4_K_M.gguf": b"u", "mmproj-Q8_0.gguf": b"x"}


def test_a_tag_fetches_only_its_parts_and_the_next_call_asks_nothing(hub):
    hub.commits[MAIN], said = GGUF, []
    path = locate_gguf(f"{NAME}:q8_0", announce=said.append)
    assert (hub.fetched, said) == (list(PARTS), [f"Downloading {NAME}:q8_0 (3 kB)"])
    assert contents(path.parent) == {file.removeprefix("Q8_0/"): data for file, data in PARTS.items()}
    hub.requests.clear()
    assert locate_gguf(f"{NAME}:Q8_0") == path
    assert hub.requests == []


def test_a_cached_file_does_not_stand_in_for_another_tag_or_revision(hub):
    hub.commits = {MAIN: GGUF, TAGGED: {"tiny-Q4_K_M.gguf": b"old"}}
    assert locate_gguf(f"{NAME}:UD-Q4_K_M").read_bytes() == b"u"
    assert locate_gguf(f"{NAME}:Q4_K_M").read_bytes() == b"4"
    assert locate_gguf(f"{NAME}:Q4_K_M", revision="v1").read_bytes() == b"old"
    assert locate_gguf(f"{NAME}:Q4_K_M").read_bytes() == b"4"


def test_a_part_that_failed_is_fetched_at_the_next_call(hub):
    hub.commits[MAIN], last = GGUF, list(PARTS)[-1]
    hub.failures[last] = 403, {}
    with pytest.raises(ForerunError, match="refused access"):
        locate_gguf(f"{NAME}:Q8_0")
    hub.failures.clear()
    locate_gguf(f"{NAME}:Q8_0")
    assert hub.fetched == list(PARTS)


def test_an_unknown_tag_or_none_lists_those_on_offer(hub):
    hub.commits[MAIN] = GGUF
    with pytest.raises(ForerunError, match="give one of Q4_K_M, Q8_0, UD-Q4_K_M"):
        locate_gguf(f"{NAME}:Q4_K")
    assert f"name one as {NAME}:TAG, with one of Q4_K_M, Q8_0, UD-Q4_K_M" in refusal(NAME)
    assert hub.fetched == []


def test_a_tagged_model_loads_as_target_and_drafter(hub, target, tmp_path):
    hub.commits[MAIN] = {"tiny-F16.gguf": gguf_files.save(tmp_path / "file", target, "F16").read_bytes()}
    model = forerun.load(f"{NAME}:F16", draft=f"{NAME}:f16", threads=1)
    assert model._parts.summary.startswith("tiny:F16, drafted by tiny:f16")
