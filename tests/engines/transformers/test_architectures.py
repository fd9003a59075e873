"""Every kind of cache against transformers' own `generate`, in fp32."""

from functools import cache

import numpy as np
import pytest
from support.architectures import ARCHITECTURES, PROMPT, VOCAB, WINDOW, build, reference
from support.requests import request_of
from support.table import RandomTrees, finish
from support.tiny import oracle

import forerun
from forerun.decoding.choices import ChoiceSearch
from forerun.decoding.engine import chain_parents
from forerun.decoding.loop import Loop
from forerun.decoding.sampling import Sampling

LENGTH = 5 * WINDOW
TREES = [kind for kind, (_, shapes) in ARCHITECTURES.items() if shapes == "trees"]


@cache
def target_and_truth(kind):
    model = build(kind)
    truth = reference(model, PROMPT, LENGTH)
    assert len(set(truth)) > 3, "so dull a reply would hide a fault"
    return model, truth


def lead(model):
    return 1 if model.config.is_encoder_decoder else len(PROMPT)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_drafter_of_the_same_kind_changes_no_token_and_saves_passes(kind):
    target, truth = target_and_truth(kind)
    model = forerun.load(target, draft=build(kind, blur=0.03))
    assert model._frontend.engine.traits.draft_shapes == ARCHITECTURES[kind][1]
    plain, planned, fixed = (
        model.generate(PROMPT, max_tokens=LENGTH, **settings)
        for settings in ({"speculate": False}, {}, {"draft_tokens": 4})
    )
    assert plain.token_ids == planned.token_ids == fixed.token_ids == truth
    assert fixed.stats.target_passes < plain.stats.target_passes / 1.5
    assert fixed.stats.accepted < fixed.stats.drafted, "nothing was rolled back"


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(("right", "length"), [(0, 3), (2, WINDOW + 4)])
def test_a_rollback_is_the_same_as_never_having_drafted(kind, right, length):
    """From a short prompt, so that drafts cross the window's edge, and some are longer than the window."""
    target, prompt = target_and_truth(kind)[0], PROMPT[:3]
    truth = reference(target, prompt, 20)
    model = forerun.load(target, draft=oracle(min(lead(target), 3), truth, right, length))
    plain, reply = (model.generate(prompt, max_tokens=20, draft_tokens=n, logprobs=True) for n in (0, length))
    assert reply.token_ids == truth
    assert reply.stats.target_passes == -(-19 // (right + 1))
    logprobs = [[record.logprob for record in each.logprobs] for each in (plain, reply)]
    np.testing.assert_allclose(*logprobs, atol=2e-4)


@pytest.mark.parametrize("kind", TREES)
def test_random_trees_chunks_and_company_change_no_token(kind):
    target, truth = target_and_truth(kind)
    parts = forerun.load(target)._frontend
    events = [], []
    requests = [request_of(parts, PROMPT, {"max_tokens": LENGTH}, each.append) for each in events]
    for seed, request in enumerate(requests):
        request.draft = RandomTrees(seed, [0] * lead(target) + truth, VOCAB)
    finish(Loop(parts.engine, prefill_chunk=3), *requests)
    for *_, reply in events:
        assert reply.token_ids == truth
        assert reply.stats.accepted > LENGTH / 3


@pytest.mark.parametrize(
    ("kind", "shared", "cached"),
    [("gpt2", 12, 12), ("mistral", 12, 0), ("mistral", 25, 24), ("qwen3_5_text", 12, 0), ("mamba", 25, 24)],
)
def test_a_cache_is_reused_only_as_far_as_its_layers_can_go_back(kind, shared, cached):
    target, truth = target_and_truth(kind)
    model = forerun.load(target)
    model.generate(PROMPT, max_tokens=15)
    prompt = [*(PROMPT + truth)[:shared], *range(40)]
    reply = model.generate(prompt, max_tokens=10)
    assert (reply.token_ids, reply.stats.cached_tokens) == (reference(target, prompt, 10), cached)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_reads_each_prompt_anew(kind):
    target = target_and_truth(kind)[0]
    model = forerun.load(target, draft=build(kind, blur=0.03))
    prompts = [PROMPT, PROMPT[::-1], PROMPT, PROMPT[:4]]
    expected = [reference(target, prompt, 12) for prompt in prompts]
    assert expected[0] != expected[1]
    assert [model.generate(each, max_tokens=12, draft_tokens=3).token_ids for each in prompts] == expected
    replies = model.generate_many(prompts, max_tokens=12)
    assert [reply.token_ids for reply in replies] == expected
    assert [reply.stats.prompt_tokens for reply in replies] == [len(model.tokenize(each)) for each in prompts]


@pytest.mark.parametrize("kind", ["gpt2", "t5", "qwen3_5_text"])
def test_a_score_is_that_of_generating(kind):
    model = forerun.load(target_and_truth(kind)[0])
    reply = model.generate(PROMPT, max_tokens=12, temperature=1, seed=1, logprobs=True)
    scored = model.score(PROMPT, reply.token_ids)
    np.testing.assert_allclose(*([each.logprob for each in it] for it in (scored, reply.logprobs)), atol=2e-4)


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "t5", "qwen3_5_text", "mamba", "rwkv"])
def test_several_continuations_score_as_each_does_alone_after_one_prefill(kind, monkeypatch):
    model, prefilled = forerun.load(build(kind)), []
    continuations = [[3, 4, 5], [3], [6, 7], [3, 4, 8, 9]]
    engine = model._frontend.engine
    run = engine.run

    def counted(batch):
        prefilled.extend(len(rows.tokens) - rows.wanted for rows in batch)
        return run(batch)

    monkeypatch.setattr(engine, "run", counted)
    together = model.score(PROMPT, continuations)
    assert sum(prefilled) < len(PROMPT) or kind == "rwkv"
    for tokens, records in zip(continuations, together, strict=True):
        pair = ([each.logprob for each in it] for it in (records, model.score(PROMPT, tokens)))
        np.testing.assert_allclose(*pair, atol=2e-4)


def test_a_model_that_cannot_roll_back_is_decoded_plainly_and_says_so(caplog):
    target = build("rwkv")
    truth = reference(target, PROMPT, 12)  # which rescales its weights
    model = forerun.load(target)
    assert "decoded plainly" in caplog.text
    reply = model.generate(PROMPT, max_tokens=12)
    assert (reply.token_ids, reply.stats.drafted) == (truth, 0)
    assert len(model.score(PROMPT, reply.token_ids)) == 12
    with pytest.raises(forerun.ForerunError, match="draft_tokens"):
        model.generate(PROMPT, draft_tokens=2)
    with pytest.raises(forerun.ForerunError, match="cannot roll back a rejected draft token"):
        forerun.load(build("gpt2"), draft=target)


def test_a_fork_holds_only_the_memory_of_what_it_shares():
    cache = forerun.load(build("gpt2"))._frontend.engine.open()
    cache.run(list(range(100)), chain_parents(100), 1)
    cache.keep(range(100))
    fork = cache.fork(5)
    held = sum(getattr(layer, name).untyped_storage().nbytes() for layer, name in fork._attention())
    assert held == cache.attention_bytes / 20 == 5 * 2 * 2 * 48 * 4


@pytest.mark.parametrize("kind", ["gpt2", "bloom", "mamba", "rwkv", "t5"])
def test_choices_are_searched_whatever_shapes_a_model_runs(kind):
    model = forerun.load(build(kind))
    spellings = {(7, 8, 9): 0, (7, 10, 11): 1, (12, 13, 14): 2, (12, 15, 16): 3, (17, 18, 19): 4}
    scores = {path: sum(each.logprob for each in model.score(PROMPT, path)) for path in spellings}
    request = request_of(
        model._frontend, PROMPT, {"max_tokens": 3, "speculate": False}, (events := []).append
    )
    trees = model._frontend.engine.traits.draft_shapes == "trees"
    request.choices = ChoiceSearch(spellings, Sampling(), 0, trees, None)
    finish(Loop(model._frontend.engine), request)
    assert tuple(events[-1].token_ids) == max(scores, key=scores.get)
