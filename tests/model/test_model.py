import math
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import families, tiny

import forerun
from forerun.loading import drafters
from forerun.loading.load import load_pairs
from forerun.loading.progress import Progress
from forerun.settings.load import LoadOptions


@pytest.fixture(scope="module")
def model(target):
    return forerun.load(target)


def test_the_version_is_the_projects_and_no_other_name_is_made_up():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert (forerun.__version__, hasattr(forerun, "version")) == (project["version"], False)


def test_detokenizing_undoes_tokenizing(model):
    ids = model.tokenize("café<end>中", raw=True)
    assert (model.detokenize(ids), model.detokenize([])) == ("café<end>中", "")
    assert model.detokenize(np.array(ids), skip_special_tokens=True) == "café中"
    for bad in ("text", 5, np.array(5), [259], [-1], [[1]], {1, 2}):
        with pytest.raises(forerun.ForerunError, match=r"token id"):
            model.detokenize(bad)


def test_a_string_is_one_user_message_unless_raw(model):
    templated = model.tokenize("<user>hi\n<assistant>", raw=True)
    assert model.tokenize("hi") == model.tokenize([{"role": "user", "content": "hi"}]) == templated
    assert model.tokenize("hi", chat_template_kwargs={"opening": "So"}) == templated + model.tokenize(
        "So", raw=True
    )
    assert model.generate("hi", max_tokens=5).token_ids == model.generate(templated, max_tokens=5).token_ids


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_max_tokens_defaults_to_the_room_left_and_is_clamped_to_it(model, max_tokens):
    reply = model.generate([1] * 390, max_tokens=max_tokens)
    assert (len(reply.token_ids), reply.finish_reason, model.context_length) == (10, "length", 400)


def test_the_reported_seed_gives_the_reply_again(model):
    first, second = (model.generate("hi", max_tokens=20, temperature=2) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert model.generate("hi", max_tokens=20, temperature=2, seed=first.seed).token_ids == first.token_ids


def test_logprobs_come_from_the_raw_logits(model):
    assert model.generate("hi", max_tokens=1).logprobs is None
    [free] = model.generate("hi", max_tokens=1, top_logprobs=100).logprobs
    third = free.top[2]
    [forced] = model.generate(
        "hi", max_tokens=1, logprobs=True, logit_bias={third.token_id: 100}, temperature=3
    ).logprobs
    assert forced == third
    assert (free.top[0].token_id, free.top[0].logprob) == (free.token_id, free.logprob)
    assert 0.95 < sum(math.exp(entry.logprob) for entry in free.top) <= 1


def test_a_text_continuation_is_scored_token_by_token(model):
    assert [record.token for record in model.score("hi", "yes<end>!", raw=True)] == [*"yes", "<end>", "!"]
    assert [record.token for record in model.score("hi", "yes<end>!")] == [*"yes<end>!"]


@pytest.mark.parametrize(("do_sample", "temperature"), [(True, 1.7), (False, 0)])
def test_unset_settings_come_from_the_generation_config(tmp_path, model, do_sample, temperature):
    config = {"top_k": 5, "repetition_penalty": 1.3}
    configured = forerun.load(
        tiny.save(tmp_path, generation=config | {"do_sample": do_sample, "temperature": 1.7})
    )
    call = {"max_tokens": 30, "seed": 3}
    expected = model.generate("hi", temperature=temperature, **config, **call).token_ids
    assert configured.generate("hi", temperature=None, **call).token_ids == expected
    assert configured.generate("hi", repetition_penalty=1, **call).token_ids != expected


def test_auto_takes_the_sibling_or_goes_on_without_it(tmp_path, target, monkeypatch):
    monkeypatch.setattr(drafters, "sibling", lambda config: str(target))
    assert forerun.load(target).generate("hi", max_tokens=9, draft_tokens=3).stats.accepted >= 4
    monkeypatch.setattr(drafters, "sibling", lambda config: str(tmp_path))
    with pytest.warns(UserWarning, match="Drafting without"):
        assert len(forerun.load(target).generate("hi", max_tokens=9).token_ids) == 9


def test_auto_goes_on_when_only_the_sibling_does_not_fit(target, monkeypatch):
    monkeypatch.setattr(drafters, "sibling", lambda config: str(target))
    monkeypatch.setattr(drafters, "free_memory", lambda: 100_000)
    with pytest.warns(UserWarning, match="Drafting without.*memory"):
        assert len(forerun.load(target).generate("hi", max_tokens=9).token_ids) == 9


@pytest.mark.parametrize(
    ("name", "least", "free", "copied"),
    [
        ("qwen3", 1, 10**9, True),
        ("qwen3", 10**9, 10**9, False),
        ("qwen3", 1, 0, False),
        ("qwen3 moe", 1, 10**9, False),
    ],
    ids=["large", "small", "no room", "experts"],
)
def test_auto_takes_a_quantized_copy_where_that_pays(monkeypatch, name, least, free, copied):
    monkeypatch.setattr(drafters, "_WORTH_A_COPY", least)
    monkeypatch.setattr(drafters, "free_memory", lambda: free)
    assert ("at 4 bits" in forerun.load(families.saved(name))._frontend.summary) == copied


def test_a_quantized_copy_shares_its_models_table(target):
    tasks = []
    progress = Progress(task=lambda description, total: tasks.append(total) or (lambda done: None))
    [pair] = load_pairs(LoadOptions(target, threads=1), ["quantized"], progress)
    assert tasks == [pair.target.engine.pass_bytes + 259 * 70 * 2, pair.draft.engine.pass_bytes]


def test_a_known_family_without_tokenizer_json_goes_to_transformers(tmp_path, caplog):
    (families.edited("gpt2", tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").unlink()
    assert len(forerun.load(tmp_path).generate([1, 2], max_tokens=3).token_ids) == 3
    assert "no tokenizer.json" in caplog.text


@pytest.mark.parametrize("right", [0, 4])
def test_a_draft_function_that_is_too_slow_is_skipped(target, model, monkeypatch, right):
    plain, calls, clock = model.generate([1, 2, 3], max_tokens=60), [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * len(calls))

    def slow(ids):
        calls.append(ids)
        return tiny.oracle(3, plain.token_ids, right, 5)(ids)

    reply = forerun.load(target, draft=slow).generate([1, 2, 3], max_tokens=60)
    assert (reply.token_ids, len(calls)) == (plain.token_ids, 1)
