"""A name without its owner."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from support import adapters, gguf_files, tiny
from support.hub import cache_by_hand, contents

import forerun
from forerun import ForerunError
from forerun.cli.flags import ModelFlags
from forerun.cli.main import app
from forerun.loading.names import draft_with_owner
from forerun.loading.progress import Progress
from forerun.models.hub.owners import with_owner

WHOLE = {"model.safetensors": b"w"}


def meaning(name):
    return with_owner(name, lambda message: None)


def test_the_model_the_draft_and_the_adapter_are_found_with_no_request(hub, tmp_path, caplog):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    files = contents(source := tiny.save(tmp_path / "source", **sizes))
    cache_by_hand("a/Big", files)
    cache_by_hand("b/small", {"s-F16.gguf": gguf_files.save(tmp_path / "s", source, "F16").read_bytes()})
    lora = contents(adapters.by_hand(tmp_path / "lora", width=64, inner=96))
    cache_by_hand("c/tuned", lora | {"tokenizer_config.json": files["tokenizer_config.json"]})
    model = forerun.load("big", draft="small:F16", adapter="tuned", threads=1)
    assert model._frontend.summary.startswith("Big, drafted by small:F16")
    assert caplog.messages == ["big is a/Big.", "tuned is c/tuned.", "small:F16 is b/small:F16."]
    assert hub.requests == []

    with app.commands["serve"].make_context("serve", ["Big", "--draft=small:F16", "--adapter=tuned"]) as it:
        assert ModelFlags.read(it.params, "Big") == ModelFlags(
            "a/Big", draft="b/small:F16", adapter="c/tuned"
        )
    Path("in.jsonl").write_text(json.dumps({"prompt": "a", "max_tokens": 1}))
    for name in ("Big", "a/Big"):  # one job
        CliRunner().invoke(app, ["batch", "in.jsonl", "-o", "out", "-m", name], catch_exceptions=False)


def test_a_server_keeps_the_name_that_it_was_given(hub, monkeypatch):
    def load(flags, name):
        raise ForerunError(f"{flags.model} as {name}")

    cache_by_hand("openai-community/gpt2", WHOLE)
    monkeypatch.setattr(ModelFlags, "load", load)
    monkeypatch.setattr("forerun.cli.log.start", lambda level: None)
    with pytest.raises(ForerunError, match=r"^openai-community/gpt2 as gpt2$"):
        CliRunner().invoke(app, ["serve", "gpt2", "--port=0"], catch_exceptions=False)


def test_several_that_fit_are_listed(hub):
    for name in ("a/m", "b/M", "c/m2"):
        cache_by_hand(name, WHOLE)
    with pytest.raises(ForerunError, match=r"give one of a/m, b/M\.$"):
        forerun.load("m")


def test_only_those_fit_that_hold_such_weights_if_any_does(hub):
    cache_by_hand("gated/m", {"config.json": b"{}"})
    assert meaning("m") == "gated/m"
    cache_by_hand("a/m", WHOLE)
    cache_by_hand("b/m", {"m-Q4_0.gguf": b"4"})
    cache_by_hand("c/m", {"m-Q8_0.gguf": b"8"})
    assert [meaning(name) for name in ("m", "m:Q4_0", "m:q8_0")] == ["a/m", "b/m:Q4_0", "c/m:q8_0"]


def test_a_name_that_works_without_an_owner_keeps_its_meaning(hub):
    names = ["folder", "folder:Q4_0", "file", "bare", "gpt2", "t5-small", "./m", "b/m", Path("m")]
    for name in ("folder", "file", "bare", "gpt2", "t5-small", "m"):
        cache_by_hand(f"a/{name}", WHOLE)
    cache_by_hand("bare", WHOLE)
    Path("folder").mkdir()
    Path("file").touch()
    assert [*map(meaning, names)] == names
    cache_by_hand("openai-community/gpt2", WHOLE)
    assert meaning("gpt2") == "openai-community/gpt2"


@pytest.mark.parametrize("draft", ["auto", "lookup", "quantized", "bigram:a", "mine.py:guess"])
def test_no_cached_model_takes_the_place_of_a_kind_of_draft(hub, draft):
    cache_by_hand(f"a/{draft.partition(':')[0]}", WHOLE)
    assert draft_with_owner(draft, Progress()) == draft


@pytest.mark.parametrize("offline", [False, True])
def test_a_part_of_a_name_is_not_guessed_but_gets_the_whole_ones(hub, monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    cache_by_hand("a/Smol-360M", WHOLE)
    with pytest.raises(ForerunError, match="as in a/Smol-360M, which the cache has"):
        forerun.load("smol")
