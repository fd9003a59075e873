"""Caches that another program has filled file by file."""

import json
from contextlib import suppress

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.hub import MAIN, NAME, SINGLE, TAGGED, contents, refusal

from forerun.models.hub import locate, transformers_files

PLAIN = {file: SINGLE[file] for file in SINGLE.keys() - {"chat_template.json", "processor_config.json"}}
SOUGHT = [*PLAIN, "special_tokens_map.json", "added_tokens.json"]  # by transformers
TEMPLATE = "chat_template.jinja"


def without(files, *names):
    return {file: content for file, content in files.items() if file not in names}


def fill(hub, offered, sought):
    hub.commits[MAIN] = offered
    for file in sought:
        with suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(NAME, file)
    hub.requests.clear()
    hub.fetched.clear()


@pytest.fixture(params=["offline mode", "no network"])
def disconnect(request, hub, monkeypatch):
    if request.param == "no network":
        return hub.stop
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("never_there", [None, TEMPLATE, "generation_config.json", "tokenizer_config.json"])
def test_marks_of_what_never_was_there_spare_the_request(hub, never_there):
    fill(hub, without(PLAIN, never_there), SOUGHT)
    assert (contents(locate(NAME)), hub.requests) == (without(PLAIN, never_there), [])


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("missing", sorted(without(PLAIN, "config.json")))
def test_a_file_that_was_never_sought_is_fetched_and_then_nothing_is_asked(hub, missing, marked):
    fill(hub, PLAIN, [file for file in (SOUGHT if marked else PLAIN) if file != missing])
    assert (contents(locate(NAME)), hub.fetched) == (PLAIN, [missing])
    hub.requests.clear()
    assert (contents(locate(NAME)), hub.requests) == (PLAIN, [])


def test_a_cache_filled_by_hand_gets_the_files_that_no_name_would_find(hub):
    extra = "additional_chat_templates/tool_use.jinja"
    fill(
        hub, PLAIN | {extra: b"tools", "special_tokens_map.json": b"{}"}, [*PLAIN, "special_tokens_map.json"]
    )
    assert (locate(NAME) / extra).read_bytes() == b"tools"


def test_a_processors_template_is_fetched(hub):
    offered = without(SINGLE, TEMPLATE) | {"config.json": b'{"vision_config": {}}'}
    fill(hub, offered, SOUGHT)
    assert contents(locate(NAME)) == offered


def test_it_is_completed_from_its_own_commit_and_keeps_its_weights(hub):
    cached = without(PLAIN, "model.safetensors") | {"pytorch_model.bin": b"x"}
    fill(hub, PLAIN | cached, without(cached, TEMPLATE))
    hub.branches["main"] = TAGGED
    assert (contents(locate(NAME, files=transformers_files(False))), hub.fetched) == (cached, [TEMPLATE])


@pytest.mark.parametrize("missing", [TEMPLATE, "generation_config.json", "tokenizer_config.json"])
def test_offline_a_doubt_is_refused_by_name(hub, disconnect, missing):
    fill(hub, PLAIN, [file for file in SOUGHT if file != missing])
    disconnect()
    assert f"The cache lacks {missing}. If the repository has no such file, give the folder" in refusal(NAME)


def test_offline_a_file_is_not_missed_if_another_says_the_same(hub, disconnect):
    config = json.dumps({"eos_token": ".", "chat_template": "a"}).encode()
    offered = without(PLAIN, TEMPLATE) | {"tokenizer_config.json": config}
    fill(hub, offered, offered)
    disconnect()
    assert contents(locate(NAME)) == offered
