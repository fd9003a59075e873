import errno
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from support.hub import INDEX, MAIN, NAME, SHARDED, SMALL, refusal

from forerun.models.hub import locate


def test_an_unknown_repository_is_refused(hub):
    assert "owner/other is neither a folder nor a model on Hugging Face" in refusal("owner/other")


def test_a_name_without_its_owner_is_told_the_form(hub):
    assert "give owner/model" in refusal("tiny")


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
