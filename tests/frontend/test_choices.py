import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare
from support import encoder_decoders, families, scripted, tiny
from support.choices import scores, winner
from support.scripted import THOUGHT, WEATHER, added_up

import forerun
from forerun import ForerunError

NESTED = ["ab", "abc", "abd", "ba", "bad", "cab", "dd"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def flatten(tensors):
        tensors["lm_head.weight"] *= 0.2

    with forerun.load(tiny.save(tmp_path_factory.mktemp("flat"), edit=flatten), threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    script = (*THOUGHT, "\n\n", "New", " York", " City")
    with forerun.load(scripted.save(tmp_path_factory.mktemp("thinker"), script), draft="quantized") as model:
        yield model


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3.5", next(iter(encoder_decoders.FORMS))])
def test_the_choice_with_the_highest_score_wins(name):
    folder = (encoder_decoders if name in encoder_decoders.FORMS else families).saved(name)
    rng, seen = random.Random(0), set()
    with forerun.load(folder, draft="lookup", threads=1) as model:
        for _ in range(8):
            prompt, choices = "".join(rng.choices("abcd", k=20)), rng.sample(NESTED, 4)
            reply = model.generate(prompt, choices=choices, logprobs=True)
            assert (reply.text, reply.token_ids) == winner(model, prompt, choices)
            assert (reply.logprobs, reply.finish_reason) == (model.score(prompt, reply.token_ids), "stop")
            seen.add(reply.text)
    assert len(seen) > 1


def test_more_choices_than_one_pass_holds(model):
    choices = [a + b + c for a in "abcdefgh" for b in "abcdefghijkl" for c in "a"]
    reply = model.generate("Hi", choices=choices)
    assert (reply.text, reply.token_ids) == winner(model, "Hi", choices)
    assert reply.stats.target_passes > 0


def test_long_choices_run_in_small_batches_since_each_holds_many_logits(monkeypatch):
    with forerun.load(encoder_decoders.saved("bart"), draft="lookup", threads=1) as model:
        rows, engine = [], model._frontend.engine
        run = engine.run
        monkeypatch.setattr(
            engine, "run", lambda batch: rows.append(sum(it.wanted for it in batch)) or run(batch)
        )
        model.generate_many(["a"], n=24, choices=["ab" * 30])
    assert 60 < max(rows) <= 16 * 61


def test_samples_follow_the_scores(model):
    choices, temperature = ["ab", "ac", "ba", "cc"], 0.7
    found = scores(model, "Hi", choices)
    weights = [math.exp(found[each][0] / temperature) for each in choices]

    def drawn(count, **settings):
        settings |= {"choices": choices, "temperature": temperature}
        return Counter(model.generate("Hi", seed=seed, **settings).text for seed in range(count))

    counts = drawn(300)
    assert chisquare([counts[each] for each in choices], [300 * w / sum(weights) for w in weights])[1] > 0.01
    assert drawn(40, top_k=2).keys() == {*sorted(found, key=found.get)[-2:]}


def test_a_bias_moves_a_score_and_can_ban_a_choice(model):
    worst, best = sorted("ab", key=scores(model, "Hi", "ab").get)
    [worst_id], [best_id] = (model.tokenize(each, raw=True) for each in (worst, best))
    for bias in ({worst_id: 20}, {best_id: False}):
        assert model.generate("Hi", choices=["a", "b"], logit_bias=bias).text == worst
    with pytest.raises(ForerunError, match="every choice"):
        model.generate("Hi", choices=["a", "b"], logit_bias={worst_id: False, best_id: False})


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("choice", [" a\n", "é<think>", "<tool_call>{}"])
def test_the_text_is_the_choice_as_it_was_given(model, choice, raw):
    stream = model.stream("Hi", choices=[choice], raw=raw, stop=["\n", "é", "<think>"])
    assert [piece.text for piece in stream if piece.text] == [choice] == [stream.reply.text]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [(["New", "New York", "Old"], "New York"), (["New", "New Delhi"], "New"), (["York", "New"], "New")],
)
@pytest.mark.parametrize("settings", [{}, {"draft_tokens": 7}, {"temperature": 1, "rule": "rejection"}])
def test_the_choice_follows_the_thinking(thinker, choices, expected, settings):
    stream = thinker.stream("Hi", choices=choices, **settings)
    assert added_up(list(stream)) == ("The user asks about the sky.", expected, [])
    assert (stream.reply.text, stream.reply.finish_reason) == (expected, "stop")


def test_a_choice_gets_the_space_that_the_model_would_write(thinker):
    reply = thinker.generate("New", choices=["Delhi", "York"], raw=True)
    assert (reply.text, reply.token_ids) == ("York", thinker.tokenize(" York", raw=True))


def test_a_budget_closes_the_thinking_and_a_limit_cuts_no_choice_in_two(thinker):
    choices = ["New York", "Old"]
    reply = thinker.generate("Hi", choices=choices, thinking_budget=1)
    assert (reply.reasoning, reply.text) == ("The user asks", "New York")
    for max_tokens in (3, 6):
        reply = thinker.generate("Hi", choices=choices, max_tokens=max_tokens)
        assert (reply.text, reply.finish_reason, len(reply.token_ids)) == ("", "length", max_tokens)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"choices": "yes"}, "a list of strings"),
        ({"choices": {"a", "b"}}, "a list of strings"),
        ({"choices": np.array("yes")}, "a list of strings"),
        ({"choices": []}, "from 1 to 2,000"),
        ({"choices": ["a"] * 2001}, "from 1 to 2,000"),
        ({"choices": ["a", ""]}, "none of them empty"),
        ({"choices": [1, 2]}, "a list of strings"),
        ({"choices": ["\ud800"]}, "surrogate"),
        ({"choices": ["a" * 200_000, "b" * 200_000]}, "256,000 bytes"),
        ({"choices": ["a" * 129]}, "129 tokens, and there is room for 128; shorten it.$"),
        ({"choices": ["a", "bcd"], "max_tokens": 2}, "'bcd' has 3 tokens.*raise max_tokens"),
        ({"choices": ["<end>"], "raw": True}, "no plain tokens"),
        ({"choices": ["a"], "regex": "a"}, "regex cannot be combined with choices"),
        ({"choices": ["a"], "schema": {}}, "choices cannot be combined with schema"),
        ({"choices": ["a"], "tools": [WEATHER]}, "choices cannot be combined with tools"),
        ({"choices": ["a"], "min_tokens": 1}, "choices cannot be combined with min_tokens"),
        ({"choices": ["a"], "trace": True}, "choices cannot be combined with trace.*as a regex"),
        ({"choices": ["a"], "num_beams": 2}, "Beam search cannot be combined with choices"),
    ],
)
def test_bad_choices_are_refused(model, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        model.generate("Hi", **settings)
