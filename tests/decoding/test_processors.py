"""A checkpoint's logits processors, at drafted positions too, against transformers' own `generate`."""

import math

import pytest
from support import scripted, tiny
from support.architectures import PROMPT, build, reference

import forerun
from forerun.settings.call import checked

LENGTH = 30


def rules_that_bite(free):
    """Each changes the reply `free`, which the model gives with no rule."""
    return {
        "suppressed": {"suppress_tokens": [free[2], free[7], 9999]},
        "suppressed first": {"begin_suppress_tokens": [free[0]]},
        "bad words": {"bad_words_ids": [[free[6]], free[2:4]]},
        "least length": {"eos_token_id": free[2], "min_length": 22},
        "least new": {"eos_token_id": free[2], "min_new_tokens": 9},
        "no token twice": {"no_repeat_ngram_size": 1},
        "forced end": {"forced_eos_token_id": 7, "eos_token_id": 7},
    }


def guessed(target, free, prompt=PROMPT):
    """Plainly, with guesses that break the rules, and with guesses that keep them."""
    expected, lead = reference(target, prompt, LENGTH), 1 if target.config.is_encoder_decoder else len(prompt)
    replies = [
        forerun.load(target, draft=tiny.oracle(lead, script)).generate(
            prompt, max_tokens=LENGTH, draft_tokens=n
        )
        for script, n in ((free, 0), (free, 8), (expected, 8))
    ]
    assert [reply.token_ids for reply in replies] == [expected] * 3
    assert replies[2].stats.accepted >= 0.6 * len(expected)
    return replies[2]


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@pytest.mark.parametrize("rule", rules_that_bite(range(9)))
def test_a_processor_holds_at_every_drafted_position(kind, rule):
    free = reference(build(kind), PROMPT, LENGTH)
    generation = rules_that_bite(free)[rule]
    reply = guessed(build(kind, generation=generation), free)
    ends = generation.get("eos_token_id")
    assert reply.token_ids != (free[: free.index(ends) + 1] if ends in free else free)
    assert reply.finish_reason == ("length" if len(reply.token_ids) == LENGTH else "stop")


@pytest.mark.parametrize(
    "generation",
    [
        {"no_repeat_ngram_size": 2},
        {"forced_bos_token_id": 9},
        {"forced_bos_token_id": 9, "begin_suppress_tokens": list(range(10, 250))},
        {"encoder_no_repeat_ngram_size": 1},
    ],
    ids=", ".join,
)
def test_the_processors_of_an_encoder_decoder(generation):
    prompt = list(range(50, 237))
    free = reference(build("bart"), prompt, LENGTH)
    assert guessed(build("bart", generation=generation), free, prompt).token_ids != free


def test_the_cpu_engine_and_sampling_obey_them_too(tmp_path):
    rules = {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(100)), "min_new_tokens": 80}
    folder = tiny.save(tmp_path, generation=rules | {"eos_token_id": list(range(200, 230))})
    model = forerun.load(folder, draft="quantized")
    plain, coupled, rejected = (
        model.generate([1, 2], temperature=1, seed=3, **settings)
        for settings in ({"speculate": False}, {"draft_tokens": 4}, {"rule": "rejection"})
    )
    assert tiny.exact(coupled) == tiny.exact(plain)
    for reply in (coupled, rejected):
        assert len(set(reply.token_ids)) == len(reply.token_ids) > 80
        assert min(reply.token_ids) >= 100
        assert reply.stats.accepted > 30


def test_processors_that_leave_no_token_give_an_error(tmp_path):
    model = forerun.load(tiny.save(tmp_path, generation={"no_repeat_ngram_size": 1}))
    with pytest.raises(forerun.ForerunError, match="ban every token"):
        model.generate([1], max_tokens=300)


def test_a_calls_bans_replace_the_checkpoints_as_in_transformers():
    free = reference(bare := build("gpt2"), PROMPT, LENGTH)
    own = {"bad_words_ids": [[free[0]]], "no_repeat_ngram_size": 1}
    with forerun.load(build("gpt2", generation=own)) as model:
        for bans in (
            {"bad_words_ids": [], "no_repeat_ngram_size": 0},
            {"bad_words_ids": [[free[6]], free[2:4], free[1:4], [free[2], 5]], "no_repeat_ngram_size": 0},
            {"no_repeat_ngram_size": 2},
        ):
            merged = {name: value for name, value in (own | bans).items() if value}
            expected = reference(bare, PROMPT, LENGTH, **merged)
            assert model.generate(PROMPT, max_tokens=LENGTH, **bans).token_ids == expected
            assert expected != model.generate(PROMPT, max_tokens=LENGTH).token_ids


def test_a_bad_word_is_banned_with_a_space_and_without(tmp_path):
    model = forerun.load(scripted.save(tmp_path, ["rain", " rain", " snow"]))
    assert model.generate("Hi").text == "rain rain snow"
    for word in ("rain", " rain"):
        for prompt in ("Hi", "Hi,rain"):
            assert "rain" not in model.generate(prompt, raw=True, bad_words=word, max_tokens=4).text
    assert model.generate("Hi", bad_words=["rain snow"], max_tokens=3).text[:10] != "rain rain "
    assert model.generate("Hi", bad_words=["<end>"], max_tokens=9).finish_reason == "length"


def test_a_dead_end_that_only_a_draft_reaches_fails_nothing(tmp_path):
    model = forerun.load(tiny.save(tmp_path), draft="quantized")
    settings = {"rule": "rejection", "temperature": 1, "max_tokens": 9, "logit_bias": {7: 100}}
    dead_end = [[7, token] for token in range(tiny.CONFIG["vocab_size"])]

    def no_seven(ids, logits):
        logits[7] = -math.inf
        return logits

    reply = model.generate([1], bad_words_ids=dead_end, logits_processors=[no_seven], **settings)
    assert (len(reply.token_ids), reply.stats.accepted) == (9, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bad_words_ids": [1, 2]}, "a list of lists"),
        ({"bad_words_ids": [[]]}, "none of them empty"),
        ({"bad_words_ids": [[259]]}, "from 0 to 258"),
        ({"bad_words_ids": [[1] * 129]}, "lists of up to 128"),
        ({"bad_words_ids": [[1]] * (2**18 + 1) + [None]}, "up to 262,144 ids"),
        ({"bad_words": ["a"] * 4097}, "up to 4096 strings"),
        ({"bad_words": [""]}, "none of them empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bans_are_refused(settings, words):
    with pytest.raises(forerun.ForerunError, match=words):
        checked(settings, 259)
