"""The planner on a simulated machine, whose clock is the sum of its passes' known costs."""

import numpy as np
import pytest
from support import families
from support.machine import LENGTH, PROMPT, VOCAB, Machine
from support.table import TableModel, decode, drafting_loop, finish, request
from support.tiny import oracle

from forerun.decoding.engine import Traits
from forerun.decoding.request import DraftSettings
from forerun.drafting.calibration import Tally
from forerun.drafting.costs import PassCosts
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.models.checkpoint import read_checkpoint
from forerun.models.families import read_graph


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_cheap_good_drafter_pays(monkeypatch, temperature):
    machine = Machine(monkeypatch)
    assert machine.race(machine.engine(0.04, blur=1.2), temperature=temperature)[0] > 2


@pytest.mark.parametrize(
    ("seconds", "table", "temperature"),
    [
        (0.05, {"seed": 9}, 0),
        (0.05, {"seed": 9, "scale": 50}, 0),
        (1.0, {}, 0),
        (0.3, {"blur": 6}, 0),
        (0.05, {"blur": 2}, 20),
    ],
    ids=["random", "random and sure", "as large as the target", "slow and poor", "hot"],
)
@pytest.mark.parametrize("ridge", [1.5, 6])
def test_a_drafter_that_loses_is_left_alone(monkeypatch, ridge, seconds, table, temperature):
    machine = Machine(monkeypatch, ridge)
    assert machine.race(machine.engine(seconds, **table), temperature=temperature)[0] > 0.95


def test_trees_grow_with_the_rows_that_are_free(monkeypatch):
    rows = []
    for ridge in (3, 24):
        machine = Machine(monkeypatch, ridge)
        stats = machine.race(machine.engine(0.02, blur=2))[1]
        rows.append(1 + stats.drafted / stats.target_passes)
    assert rows[0] < 5 < 10 < rows[1]


def test_the_costs_know_from_plain_passes_that_more_rows_read_more_experts():
    traits = CpuEngine(read_graph(read_checkpoint(families.saved("qwen3 moe"))), start_machine(1)).traits
    chosen, other = 2 * 3 * 3 * 37 * 78, 3 * 78 * 288 + 3 * 101 * 78 + 2 * 7 * 78 + 259 * 78
    assert (traits.expert_share, traits.expert_chance) == (chosen / (chosen + other), 3 / 7)
    dense, sparse = PassCosts(Traits()), PassCosts(Traits(expert_share=0.6, expert_chance=8 / 128))
    for each in (dense, sparse):
        each.record(1, 1.0)
    assert dense.seconds()[3] < 1.1
    assert sparse.seconds()[3] == pytest.approx(0.4 + 0.6 * 16 * (1 - (15 / 16) ** 4), rel=0.01)


def test_a_function_earns_long_drafts_or_loses_them(monkeypatch):
    right = Machine(monkeypatch, 16).race(function=lambda truth: oracle(30, truth))[1]
    assert right.accepted / right.target_passes > 10
    wrong = Machine(monkeypatch, 1).race(function=lambda truth: oracle(30, truth, 0, 9, VOCAB))
    assert wrong[0] > 0.95


def test_a_drafter_timed_at_a_bad_moment_is_tried_again(monkeypatch):
    machine, record = Machine(monkeypatch), PassCosts.record

    def unlucky(self, rows, seconds):
        record(self, rows, seconds * (100 if seconds < 1 and not self.known else 1))

    monkeypatch.setattr(PassCosts, "record", unlucky)
    assert machine.race(machine.engine(0.04, blur=1.2))[0] > 1.6


def test_the_costs_find_the_curve_through_noise_drift_and_outliers():
    rng, measured = np.random.default_rng(0), PassCosts(Traits())
    truth = np.maximum(1, np.arange(1, 25) / 10) * 0.1
    truth[4] *= 1.3
    for i in range(600):
        rows = int(rng.integers(1, 25))
        measured.record(
            rows, truth[rows - 1] * rng.normal(1, 0.05) * (1.5 if i > 300 else 1) * (9 if i % 50 == 49 else 1)
        )
    found = measured.seconds()[:24]
    np.testing.assert_allclose(found, 1.5 * truth, rtol=0.15)
    assert found[4] > 1.05 * found[5]


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_a_tally_moves_a_claim_to_the_true_rate(rate):
    tally = Tally()
    assert tally.corrected(0.6) == 0.6
    for i in range(200):
        tally.add(0.6, i % 10 < 10 * rate)
    assert tally.corrected(0.6) == pytest.approx(rate, abs=0.08)


@pytest.mark.parametrize(("right", "speedup"), [(0, 0.95), (5, 1.8)])
def test_a_slow_function_is_called_only_while_it_pays(monkeypatch, right, speedup):
    machine = Machine(monkeypatch)

    def source(truth):
        def slow(ids):
            machine.now += 1.5
            return oracle(30, truth, right, 5, VOCAB)(ids)

        return slow

    assert machine.race(function=source)[0] > speedup


def costly_q(machine, truth, seconds):
    """It is sure of the next token, and right nine times in ten."""

    def q(ids):
        machine.now += seconds
        place = len(ids) - len(PROMPT)
        return {truth[place] if place % 10 else 0: 1.0}

    return q


@pytest.mark.parametrize(("ridge", "seconds"), [(1, 0.2), (1, 0.6), (2, 0.6)])
def test_a_right_function_stands_idle_where_rows_are_too_dear_to_repay_it(monkeypatch, ridge, seconds):
    machine = Machine(monkeypatch, ridge)
    assert machine.race(function=lambda truth: costly_q(machine, truth, seconds), temperature=3)[0] > 0.96


def test_a_function_is_priced_by_its_share_of_a_batchs_pass(monkeypatch):
    seconds, truth = [], decode(Machine(monkeypatch).engine(1.0), PROMPT, 100, temperature=3).tokens
    for draft in (None, DraftSettings()):
        machine = Machine(monkeypatch, 64)
        loop = drafting_loop(machine.engine(1.0), function=costly_q(machine, truth, 0.12))
        finish(
            loop, *(request(TableModel(VOCAB), PROMPT, 100, draft=draft, temperature=3) for _ in range(16))
        )
        seconds.append(machine.now)
    assert seconds[0] / seconds[1] > 0.95


def test_a_prediction_with_edits_gives_long_runs(monkeypatch):
    def edited(truth):
        return [*truth[:60], 1, 2, 3, *truth[62:130], *truth[140:]]

    assert Machine(monkeypatch, 12).race(prediction=edited, temperature=3)[0] > 5


@pytest.mark.parametrize("ridge", [4, 8])
@pytest.mark.parametrize("company", [4, 16])
def test_a_large_batch_is_not_slower_than_plain(monkeypatch, company, ridge):
    seconds, prompt = [], list(range(100))
    for speculate in (False, True):
        machine = Machine(monkeypatch, ridge)
        loop = drafting_loop(machine.engine(1.0), machine.engine(0.04, blur=1.2))
        draft = DraftSettings() if speculate else None
        finish(loop, *(request(TableModel(VOCAB), [i, *prompt], 60, draft=draft) for i in range(company)))
        seconds.append(machine.now)
    assert seconds[0] / seconds[1] > 0.97


def long_prompt(target, small, length, replies):
    """The speed-ups of decoding for replies of these lengths, in the turns of one chat."""
    loop, tokens, found = drafting_loop(target, small), [i % VOCAB for i in range(length)], []
    for count in replies:
        [run] = finish(loop, request(target, tokens, count, draft=DraftSettings()))
        tokens = [*tokens, *run.tokens, 1, 2, 3]
        found.append((count - 1) / run.outcome.decode_seconds)
    return found


@pytest.mark.parametrize("reply", [8, 16, 32])
def test_a_short_reply_does_not_wait_for_the_drafter_to_prefill_a_long_prompt(monkeypatch, reply):
    machine = Machine(monkeypatch)
    small = machine.engine(0.1, blur=1.2)
    assert long_prompt(machine.engine(1.0), small, 1000, [reply])[0] > 0.95
    assert sum(small.passes) < 300


def test_a_long_reply_earns_the_drafter_the_whole_prompt_and_later_turns_keep_it(monkeypatch):
    machine = Machine(monkeypatch)
    small = machine.engine(0.04, blur=1.2)
    speeds = long_prompt(machine.engine(1.0), small, 500, [150, 10, 10])
    assert min(speeds) > 1.5
    assert 450 < sum(size for size in small.passes if size > 20) < 650, "the prompt is prefilled once"


def test_a_drafter_stands_idle_where_noise_decides_the_tokens(monkeypatch):
    machine = Machine(monkeypatch)
    small = machine.engine(0.05, blur=2)
    machine.race(small, temperature=100)
    assert len(small.passes) < LENGTH / 5


@pytest.mark.parametrize("length", [8, 16, 40, 120])
@pytest.mark.parametrize("ridge", [1, 2, 6])
@pytest.mark.parametrize("seconds", [0.05, 0.2])
def test_a_sure_and_wrong_drafter_costs_a_reply_half_a_pass_and_a_fiftieth(
    monkeypatch, seconds, ridge, length
):
    machine = Machine(monkeypatch, ridge)
    loop = drafting_loop(machine.engine(1.0), machine.engine(seconds, seed=9, scale=50))
    for start in range(4):
        [run] = finish(loop, request(TableModel(VOCAB), [start, *PROMPT], length, draft=DraftSettings()))
    assert run.outcome.decode_seconds - (length - 1) <= 0.7 + 0.03 * length


@pytest.mark.parametrize("length", [30, 200, 1000])
def test_the_draft_model_delays_the_first_token_by_at_most_a_tenth(monkeypatch, length):
    waits = []
    for draft in (None, DraftSettings()):
        machine = Machine(monkeypatch)
        loop = drafting_loop(machine.engine(1.0), machine.engine(0.15, blur=0.5))
        for start in range(2):
            prompt = [start, *(i % VOCAB for i in range(length))]
            [run] = finish(loop, request(TableModel(VOCAB), prompt, 40, draft=draft))
        waits.append(run.outcome.prompt_seconds)
    assert waits[0] <= waits[1] <= 1.105 * waits[0]


def test_a_plain_round_is_timed_first_and_now_and_then_again(monkeypatch):
    machine = Machine(monkeypatch, 8)
    target = machine.engine(1.0)
    decode(target, PROMPT, 1500, draft=DraftSettings(), small=machine.engine(0.02, blur=2.5))
    assert target.passes[1:3] == [1, 1]
    assert 1 <= target.passes[3:-1].count(1) <= len(target.passes) / 20


@pytest.mark.parametrize("length", [None, 12])
def test_nothing_is_drafted_after_an_end_token(monkeypatch, length):
    machine = Machine(monkeypatch, 20)
    target, small = machine.engine(1.0, scale=50), machine.engine(0.01, scale=50)
    plain = decode(target, PROMPT, 40).tokens
    end = next(i for i in range(6, 11) if plain[i] not in plain[:i])
    loop = drafting_loop(target, small)
    finish(loop, request(target, [1], 40, draft=DraftSettings()))  # so that the passes have been timed
    ending = request(target, PROMPT, 40, draft=DraftSettings(length), end_tokens={plain[end]})
    [run] = finish(loop, ending)
    assert run.tokens == plain[: end + 1]
    assert end / 2 < run.outcome.drafted <= end
