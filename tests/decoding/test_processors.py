"""A checkpoint's logits processors, at drafted positions too, against transformers' own `generate`."""

import pytest
from support import tiny
from support.architectures import PROMPT, build, reference

import forerun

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
