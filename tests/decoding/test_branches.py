"""The prefix cache over caches that forget: a recurrent layer has only its last state."""

import numpy as np
import pytest
from support import families
from support.tiny import exact

import forerun

SETTINGS = {"max_tokens": 300, "temperature": 1, "seed": 1, "logprobs": True}


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def cached(name, *groups, **settings):
    """The cached tokens of each prompt. Those of a group come together, and each reply is checked."""
    folder, settings, found = families.saved(name), SETTINGS | settings, []
    model = forerun.load(folder)
    for prompts in groups:
        for prompt, reply in zip(prompts, model.generate_many(prompts, **settings), strict=True):
            assert exact(reply) == exact(forerun.load(folder).generate(prompt, **settings))
            found.append(reply.stats.cached_tokens)
    return found


@pytest.mark.parametrize("name", ["qwen3.5", "mistral"])
def test_a_turn_that_rewrites_the_last_reply_goes_on_from_near_its_prompts_end(name):
    first = text(0, 300)
    assert cached(name, [first], [first[:-5] + text(1, 50)])[1] in range(216, 296)


@pytest.mark.parametrize("length", [30, 200])
def test_a_shared_opening_serves_from_the_third_prompt_on(length):
    prompts = [[text(0, length) + text(seed, 100)] for seed in range(1, 25)]
    assert cached("qwen3.5", *prompts, max_tokens=2) == [0, 0, *[length] * 22]


@pytest.mark.parametrize("length", [30, 200])
def test_prompts_that_come_together_prefill_their_opening_once(length):
    prompts = [text(0, length) + text(seed, 10) for seed in (1, 2, 3)]
    assert cached("qwen3.5", prompts, max_tokens=2) == [0, length, length]


def test_only_rows_that_are_not_yet_kept_are_charged_for_their_records():
    engine = forerun.load(families.saved("qwen3.5"))._frontend.engine
    idle, round_, beams = (engine.kv_cache_bytes(512, rows) for rows in (0, 80, 400))
    assert beams - idle == 5 * (round_ - idle) > 0
