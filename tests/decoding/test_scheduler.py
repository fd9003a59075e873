"""Many requests in one loop: shared prefixes, turns at prefilling, and the limit on the KV caches."""

import numpy as np
import pytest
from support import tiny
from support.table import RandomTrees, TableModel, decode, finish, request

import forerun
from forerun.decoding import scheduler
from forerun.decoding.engine import Traits
from forerun.decoding.loop import Loop
from forerun.decoding.memory import Memory
from forerun.decoding.scheduler import Scheduler
from forerun.errors import ContextError

MODEL = TableModel(12)
PLACES = MODEL.traits.max_running


def text(seed, length):
    return np.random.default_rng(seed).integers(12, size=length).tolist()


class Metered(TableModel):
    """Notes the most slots that its open caches have ever held."""

    def __init__(self):
        super().__init__(12)
        self.caches, self.peak = [], 0

    def run(self, batch):
        found = super().run(batch)
        self.caches += [
            rows.kv_cache for rows in batch if not any(rows.kv_cache is each for each in self.caches)
        ]
        self.peak = max(self.peak, sum(len(each.kept) + len(each.pending) for each in self.caches))
        return found


def test_a_prefix_is_prefilled_once_by_requests_that_come_together():
    model, shared = TableModel(12), text(0, 300)
    prompts = [[*shared, i, i] for i in range(8)]
    runs = finish(Loop(model), *(request(model, prompt, 1) for prompt in prompts))
    assert sum(model.passes) < 300 + 8 * 20
    assert min(run.outcome.cached_tokens for run in runs[1:]) > 280
    assert [run.logits for run in runs] == [decode(MODEL, prompt, 1).logits for prompt in prompts]


def test_chats_that_take_turns_each_find_their_own_prefix():
    loop, chats = Loop(MODEL), [text(seed, 40) for seed in range(5)]
    for turn in range(4):
        for chat in chats:
            [run] = finish(loop, request(MODEL, list(chat), 10))
            assert run.outcome.cached_tokens == len(chat) - 4 if turn else run.outcome.cached_tokens < 4
            chat += [*run.tokens, 1, 2, 3]
    assert loop.scheduler.prefix_caches[0].held(Memory()) == 5 * 128


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt():
    loop = Loop(MODEL)
    reply, long, short = (request(MODEL, text(n, n), 50) for n in (5, 2000, 100))
    for each in (reply, long, short):
        loop.add(each)
    for _ in range(6):
        loop.step()
    assert [len(each.listener.tokens) > 2 for each in (reply, long, short)] == [True, False, True]


def test_short_prompts_never_starve_a_long_one():
    loop, long = Loop(MODEL), request(MODEL, text(0, 720), 1)
    loop.add(long)
    for seed in range(1, 23):
        loop.add(request(MODEL, text(seed, 73), 1))
        loop.step()
    assert long.ended


@pytest.mark.parametrize("limit", [512, 1024, 2048])
def test_requests_wait_for_memory_and_no_token_changes(limit):
    model, prompts = Metered(), [text(seed, 10 + 9 * seed) for seed in range(8)]
    plain = [decode(MODEL, prompt, 260, temperature=1) for prompt in prompts]
    requests = [
        request(
            model,
            prompt,
            260,
            temperature=1,
            draft=RandomTrees(0, prompt + run.tokens, 12),
        )
        for prompt, run in zip(prompts, plain, strict=True)
    ]
    loop = Loop(model, memory=Memory(limit))
    runs = finish(loop, *requests)
    assert [run.logits for run in runs] == [run.logits for run in plain]
    assert limit / 2 < model.peak <= limit
    assert 0 < loop.scheduler.load.kv_cache_bytes <= limit


def test_a_cancelled_request_leaves_the_queue_in_the_next_step():
    loop, requests = Loop(MODEL), [request(MODEL, [i % 12], 50) for i in range(PLACES + 3)]
    for each in requests:
        loop.add(each)
    loop.step()
    assert (loop.scheduler.load.running, loop.scheduler.load.waiting) == (PLACES, 3)
    requests[-1].cancelled = requests[0].cancelled = True
    loop.step()
    assert (loop.scheduler.load.running, loop.scheduler.load.waiting) == (PLACES, 1)
    assert [each.ended for each in requests] == [each.cancelled for each in requests]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1}, {"temperature": 1, "rule": "rejection"}, {"num_beams": 2}],
    ids=["planned", "rejection", "beams"],
)
def test_a_small_limit_changes_no_reply_of_a_real_engine(target, settings, monkeypatch):
    prompts, settings = (
        [[i] * 20 for i in range(5)],
        settings | {"max_tokens": 200, "seed": 1, "logprobs": True},
    )
    free = forerun.load(target, draft="quantized").generate_many(prompts, **settings)
    tight = forerun.load(target, draft="quantized", cache_gb=1024 * 1024 / 1e9 + 1e-6)
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *given: preempted.append(preempt(*given)))
    assert [*map(tiny.exact, tight.generate_many(prompts, **settings))] == [*map(tiny.exact, free)]
    assert preempted


def test_a_limit_below_the_context_shortens_it(target):
    model = forerun.load(target, cache_gb=256 * 544 / 1e9 + 1e-6)
    assert model.context_length == model.generate([1]).stats.new_tokens + 1 == 256 - 72
    with pytest.raises(ContextError, match="context of 184"):
        model.generate([1] * 200)
    for limit, cause in ((1e-6, "raise cache_gb"), (0, "cache_gb is 0"), ("8", "cache_gb is '8'")):
        with pytest.raises(forerun.ForerunError, match=cause):
            forerun.load(target, cache_gb=limit)


def test_a_short_prompt_does_not_wait_out_a_stranger_for_the_start_that_it_shares():
    loop, shared = Loop(MODEL), text(1, 100)
    requests = [request(MODEL, prompt, 1) for prompt in (text(0, 2000), shared + text(2, 3000), [*shared, 1])]
    for each in requests:
        loop.add(each)
    for _ in range(8):
        loop.step()
    assert [each.ended for each in requests] == [False, False, True]


@pytest.mark.parametrize("shares_passes", [True, False])
def test_a_pass_that_fails_ends_only_the_request_that_caused_it(shares_passes, caplog):
    class Fragile(TableModel):
        traits = Traits(shares_passes=shares_passes)

        def run(self, batch):
            if any(len(rows.tokens) > 20 for rows in batch):
                raise MemoryError
            return super().run(batch)

    model = Fragile(12)
    runs = finish(Loop(model), *(request(model, text(n, n), 9) for n in (3, 40, 5)))
    assert isinstance(runs[1].outcome, MemoryError)
    assert [runs[0].tokens, runs[2].tokens] == [decode(MODEL, text(n, n), 9).tokens for n in (3, 5)]
    assert [record.exc_info[0] for record in caplog.records] == [MemoryError] * shares_passes


def grouped(group, count, max_tokens=200):
    requests = [request(MODEL, text(0, 5), max_tokens, seed=i, temperature=1) for i in range(count)]
    for each in requests:
        each.group = group
    return requests


def started(loop, requests, steps=3):
    for each in requests:
        loop.add(each)
    for _ in range(steps):
        loop.step()
    return requests


@pytest.mark.parametrize(("count", "limit"), [(128, 2**62), (3000, 2**62), (128, 1024)])
def test_a_small_call_gets_its_turn_at_once_beside_a_large_one(count, limit):
    loop = Loop(MODEL, memory=Memory(limit))
    many = started(loop, grouped("many", count, 40))
    [chat] = started(loop, grouped("chat", 1, 4), 4)
    assert chat.ended
    assert not any(each.ended for each in many)
    for each in many[PLACES:]:
        each.cancelled = True
    finish(loop)
    alone = finish(Loop(MODEL), *grouped(None, PLACES, 40))
    assert [each.listener.tokens for each in many[:PLACES]] == [run.tokens for run in alone]


def test_large_calls_share_the_places_evenly():
    loop = Loop(MODEL)
    calls = [started(loop, grouped(name, 100)) for name in "abcd"]
    before = [sum(len(each.listener.tokens) for each in call) for call in calls]
    loop.step()
    after = [sum(len(each.listener.tokens) for each in call) for call in calls]
    assert np.subtract(after, before).tolist() == [PLACES // 4] * 4


def test_more_calls_than_places_take_turns():
    loop = Loop(MODEL)
    calls = [started(loop, grouped(name, 20, 3), 0) for name in range(2 * PLACES)]
    started(loop, [], 6)
    assert [sum(each.ended for each in call) for call in calls] == [1] * len(calls)


def test_a_paused_request_gets_no_tokens_and_gives_up_its_place_only_when_it_is_needed():
    loop = Loop(MODEL)
    slow = started(loop, grouped("slow", PLACES, 30), 1 + 3)  # the samples first share a prefill
    for each in slow:
        each.paused = True
    assert not loop.scheduler.busy
    assert loop.scheduler.load[:2] == (0, PLACES)
    others = started(loop, grouped("others", PLACES, 5), 1 + 5)
    assert all(each.ended for each in others)
    assert {len(each.listener.tokens) for each in slow} == {3}
    for each in slow:
        each.paused = False
    finish(loop)
    alone = finish(Loop(MODEL), *grouped(None, PLACES, 30))
    assert [each.listener.logits for each in slow] == [run.logits for run in alone]


def test_a_round_looks_at_a_bounded_number_of_waiting_calls(monkeypatch):
    looked, loop = [], Loop(MODEL)
    calls = started(loop, grouped(None, 5000))
    monkeypatch.setattr(scheduler, "is_over", lambda sequence: looked.append(sequence))
    loop.step()
    assert len(looked) < 1500
    monkeypatch.undo()
    for each in calls:
        each.paused = True
    calls[-1].cancelled = True
    finish(loop)
    assert [each.ended for each in calls] == [each.cancelled for each in calls]
