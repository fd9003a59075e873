"""Speculative beam search against the plain one, and the plain one against a textbook's and transformers'."""

import numpy as np
import pytest
from scipy.special import log_softmax
from support.architectures import PROMPT, build, reference
from support.table import TableModel, drafting_loop, finish, request
from support.tiny import exact

import forerun
from forerun.decoding import beam
from forerun.decoding.beam import Beams, BeamSearch
from forerun.decoding.request import DraftSettings

START = [3, 1, 4]


def textbook(model, width, length):
    beams = [(0.0, ())]
    for _ in range(length):
        longer = [
            (score + logprob, (*tokens, token))
            for score, tokens in beams
            for token, logprob in enumerate(log_softmax(model.logits((*START, *tokens)).astype(float)))
        ]
        beams = sorted(longer, reverse=True)[:width]
    return list(beams[0][1])


def search(model, width, length, small=None, steps=None, end_tokens=frozenset()):
    made = request(model, START, length, draft=small and DraftSettings(steps))
    made.search = BeamSearch(Beams(width), made.sampler, length, end_tokens, keep_logits=True)
    [run] = finish(drafting_loop(model, small), made)
    if isinstance(run.outcome, Exception):
        raise run.outcome
    return run


@pytest.mark.parametrize("width", [2, 3, 5])
@pytest.mark.parametrize("seed", range(4))
def test_draft_tokens_save_passes_and_change_no_beam(seed, width):
    model, small = TableModel(12, seed=seed, scale=2), TableModel(12, seed=seed, scale=2, blur=0.15)
    plain, drafted = search(model, width, 40), search(model, width, 40, small, 3)
    assert plain.tokens == textbook(model, width, 40) != textbook(model, 1, 40)
    assert (drafted.tokens, drafted.logits) == (plain.tokens, plain.logits)
    assert drafted.outcome.target_passes < 0.7 * plain.outcome.target_passes
    assert 0 < drafted.outcome.accepted < drafted.outcome.drafted


@pytest.mark.parametrize("steps", [None, 1, 4])
@pytest.mark.parametrize("blur", [0, 0.5, 9])
def test_no_drafter_changes_which_ended_reply_wins(blur, steps):
    for seed in range(6):
        model, small = TableModel(20, seed=seed, scale=2), TableModel(20, seed=seed, scale=2, blur=blur)
        plain = search(model, 3, 50, end_tokens={0})
        assert search(model, 3, 50, small, steps, {0}).tokens == plain.tokens
        assert 0 not in plain.tokens[:-1]


def test_a_long_search_drops_its_dead_rows(monkeypatch):
    model, small, pending = TableModel(12, scale=2), TableModel(12, scale=2, blur=0.3), []
    run = model.run

    def watched(batch):
        pending.append(len(batch[0].kv_cache.pending))
        return run(batch)

    monkeypatch.setattr(model, "run", watched)
    assert search(model, 3, 400, small, 2).tokens == textbook(model, 3, 400)
    assert max(pending) < 500 < sum(model.passes) / 3


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "t5", "bart"])
@pytest.mark.parametrize(
    "generation",
    [
        {},
        {"length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2, "min_length": 14},
        {"length_penalty": 0.7, "early_stopping": "never", "repetition_penalty": 1.3},
    ],
    ids=["default", "as bart-large-cnn", "never early"],
)
def test_the_reply_is_that_of_transformers_beam_search(monkeypatch, kind, generation):
    monkeypatch.setattr(beam, "_MANY_ROWS", 20)
    monkeypatch.setattr(beam, "_LIVE_SHARE", 1)
    endless = reference(build(kind), PROMPT, 24, num_beams=3)
    target = build(kind, generation=generation | {"eos_token_id": [endless[9], endless[15]]})
    model, expected = (
        forerun.load(target, draft=build(kind, blur=0.01)),
        reference(target, PROMPT, 24, num_beams=3),
    )
    plain, drafted = (
        model.generate(PROMPT, max_tokens=24, num_beams=3, **settings)
        for settings in ({"speculate": False}, {"draft_tokens": 2})
    )
    assert plain.token_ids == drafted.token_ids == expected
    assert drafted.stats.accepted > 0


def test_the_cpu_engine_searches_to_the_same_bits(target, isa):
    model = forerun.load(target, draft="quantized")
    settings = {"max_tokens": 100, "num_beams": 3, "logprobs": True}
    plain = model.generate("Hello", speculate=False, **settings)
    fixed, planned = (model.generate("Hello", draft_tokens=steps, **settings) for steps in (2, None))
    among = model.generate_many(["Other", "Hello"], **settings)[1]
    assert exact(fixed) == exact(planned) == exact(among) == exact(plain)
    assert fixed.stats.target_passes < plain.stats.target_passes
    assert plain.logprobs == model.score("Hello", plain.token_ids)
    greedy = model.generate("Hello", max_tokens=100, logprobs=True)
    assert np.sum([each.logprob for each in plain.logprobs]) > np.sum(
        [each.logprob for each in greedy.logprobs]
    )
    assert "".join(piece.text for piece in model.stream("Hello", **settings)) == plain.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temperature": 0.7}, "temperature"),
        ({"stop": "x"}, "stop"),
        ({"rule": "rejection"}, "rejection"),
        ({"num_beams": 33}, "from 1 to 32"),
    ],
)
def test_settings_that_a_search_cannot_honour_are_refused(target, settings, cause):
    with pytest.raises(forerun.ForerunError, match=cause):
        forerun.load(target).generate("Hi", **{"num_beams": 2} | settings)


def test_a_model_that_runs_only_chains_refuses_beams():
    with pytest.raises(forerun.ForerunError, match="pass num_beams=1"):
        forerun.load(build("mamba")).generate(PROMPT, num_beams=2)
