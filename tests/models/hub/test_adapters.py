import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support import adapters, tiny
from support.hub import MAIN, NAME, TAGGED, contents

import forerun
from forerun import ForerunError


def reply(model, **options):
    return tiny.exact(forerun.load(model, threads=1, **options).generate("a", max_tokens=3, logprobs=True))


def test_a_published_adapter_finds_its_base_and_then_needs_no_network(hub, target, tmp_path):
    folder = adapters.by_hand(tmp_path / "lora", base_model_name_or_path=NAME, revision="v1")
    hub.commits = {MAIN: contents(folder) | {"optimizer.pt": b"x"}, TAGGED: contents(target)}
    assert reply(NAME) == reply(target, adapter=folder) != reply(target)
    assert "optimizer.pt" not in hub.fetched
    hub.requests.clear()
    assert reply(NAME) == reply(target, adapter=NAME)
    assert hub.requests == []


def test_an_adapters_config_is_refused_before_its_weights_are_fetched(hub, target, tmp_path):
    hub.commits[MAIN] = contents(adapters.by_hand(tmp_path / "lora", alora_invocation_tokens=[3]))
    with pytest.raises(ForerunError, match="alora_invocation_tokens"):
        forerun.load(target, adapter=NAME)
    assert hub.fetched == ["adapter_config.json"]


@pytest.mark.parametrize("engine", ["auto", "transformers"])
def test_the_wrong_base_is_refused_before_its_download(hub, tmp_path, engine):
    hub.commits[MAIN] = contents(tiny.save(tmp_path / "base", hidden_size=72))
    with pytest.raises(ForerunError, match="does not fit this model"):
        forerun.load(NAME, adapter=adapters.by_hand(tmp_path / "lora"), engine=engine)
    assert "model.safetensors" not in hub.fetched


@pytest.fixture
def published(hub, tmp_path):
    hub.commits[MAIN] = contents(adapters.by_hand(tmp_path / "lora"))
    hub.commits[MAIN]["chat_template.jinja"] = b"own {{ messages[0].content }}"
    return hub.commits[MAIN]


def cache_as_peft_does():
    return [Path(hf_hub_download(NAME, f"adapter_{end}")) for end in ("config.json", "model.safetensors")]


def test_an_adapter_that_peft_has_cached_still_gets_its_template(published, target):
    cache_as_peft_does()
    model = forerun.load(target, adapter=NAME)
    assert model.tokenize([{"role": "user", "content": "a"}]) == model.tokenize("own a", raw=True)


def test_offline_such_an_adapter_must_be_given_as_a_folder(hub, published, target):
    folder = cache_as_peft_does()[0].parent
    hub.stop()
    with pytest.raises(ForerunError, match=f"cannot be reached.*give the folder {folder}"):
        forerun.load(target, adapter=NAME)


def test_an_adapters_cut_file_is_fetched_again(published, target):
    expected, file = reply(target, adapter=NAME), cache_as_peft_does()[1]
    os.truncate(file, 100)
    assert reply(target, adapter=NAME) == expected


def test_offline_an_adapter_is_found_though_its_branch_has_moved_on(hub, published, target):
    expected = reply(target, adapter=NAME)
    hub.branches["main"] = TAGGED
    hf_hub_download(NAME, "README.md")
    hub.stop()
    assert reply(target, adapter=NAME) == expected


@pytest.mark.parametrize("cached", [False, True])
def test_weights_that_may_or_may_not_include_the_adapter_beside_them_are_refused(
    hub, published, target, cached
):
    """transformers would apply it, whether they do or not."""
    published |= contents(target)
    for file in published if cached else ():
        hf_hub_download(NAME, file)
    with pytest.raises(ForerunError, match="holds both weights and an adapter"):
        forerun.load(NAME)
    assert cached or hub.fetched == []
