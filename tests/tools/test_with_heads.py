"""`bench` and `analyze` with draft heads."""

import time
from collections import Counter

import pytest
from support import dflash, mtp

from forerun.cli.flags import ModelFlags
from forerun.engines.cpu.engine import CpuEngine
from forerun.tools.analyze.analysis import analyze
from forerun.tools.analyze.encoder_passes import EncoderPasses
from forerun.tools.analyze.measures import Record, observe
from forerun.tools.analyze.prediction import predict
from forerun.tools.bench import runs
from forerun.tools.bench.passes import measure_passes
from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, own_columns

CASE, SETTINGS = Case(1, "", "%&'(#+$,"), {"max_tokens": 30, "temperature": 0.0, "raw": True}
FREE_ROWS = [1.0] * 13


def loaded(target, *drafts):
    return ModelFlags(str(target), threads=1).load_each([str(each) for each in drafts])


@pytest.fixture(params=["MTP", "DSpark"])
def frontend(request):
    target = mtp.saved(mtp.DENSE)
    return loaded(target, "auto" if request.param == "MTP" else dflash.random_head("dspark", target))[0]


def test_the_plain_column_runs_no_head_and_asks_for_no_hidden_states(frontend, monkeypatch):
    work, run = Counter(), CpuEngine.run

    def counted(engine, batch):
        work["head"] += engine is not frontend.engine
        work["taps"] += sum(len(rows.hidden_layers) for rows in batch)
        return run(engine, batch)

    monkeypatch.setattr(CpuEngine, "run", counted)
    columns = own_columns(frontend, SETTINGS | {"max_tokens": 40, "draft_tokens": 2}, [CASE])
    plain = columns[PLAIN](CASE)
    assert (work.total(), plain.drafter_seconds) == (0, 0)
    assert columns[SPECULATIVE](CASE).token_ids == plain.token_ids
    assert min(work["head"], work["taps"]) > 0


def test_a_heads_pass_is_measured_beside_its_floor(frontend):
    passes = measure_passes(frontend)
    assert None not in (passes.drafter_ms, passes.drafter_floor_ms)


def test_a_heads_writes_of_the_prompt_count_towards_no_round(frontend, monkeypatch):
    now, run = [0.0], CpuEngine.run

    def timed(engine, batch):
        now[0] += 1 if engine is frontend.engine else 1000 if len(batch[0].tokens) > 40 else 0.125
        return run(engine, batch)

    monkeypatch.setattr(CpuEngine, "run", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(runs, "perf_counter", lambda: now[0])
    column = own_columns(frontend, SETTINGS | {"max_tokens": 6, "draft_tokens": 2}, [])[SPECULATIVE]
    timing = column(Case(1, "", "a" * 50))
    assert timing.first_seconds > 1000
    assert timing.target_seconds == timing.passes
    assert timing.drafter_seconds == timing.decode_seconds - timing.passes > 0


def test_drafters_of_all_kinds_are_analyzed_together_as_each_is_alone():
    target, settings = mtp.saved(mtp.DENSE), SETTINGS | {"temperature": 1.0, "seed": 1, "max_tokens": 8}
    names = [dflash.random_head("dspark", target), "quantized", "auto", "lookup"]
    drafters = dict(zip(map(str, names), loaded(target, *names), strict=True))
    found = analyze(drafters, settings, [CASE], lambda done: None).drafters
    assert [len(each.machine.curve) - 1 for each in found] == [5, 12, 12, 12]
    assert [(len(each.reach), each.one_pass) for each in found] == [(5, 1), (0, 0), (12, 0), (0, 0)]
    for together in found[:3]:
        own = {together.draft: drafters[together.draft]}
        [alone] = analyze(own, settings, [CASE], lambda done: None).drafters
        assert (alone.alpha, alone.reach) == (together.alpha, together.reach)


def test_the_measured_reach_predicts_the_tokens_that_algorithm_1_accepts(frontend):
    """At this temperature, even a random head is often accepted."""
    record, tokens, rounds = Record(), 0, 0
    for seed in range(5):
        settings = SETTINGS | {"temperature": 2.0, "seed": seed, "ignore_eos": True}
        observe([frontend], settings, CASE, [record], EncoderPasses(frontend))
        chain = settings | {"rule": "rejection", "draft_tokens": 4}
        timing = own_columns(frontend, chain, [])[SPECULATIVE](CASE)
        tokens, rounds = tokens + timing.tokens - 1, rounds + timing.passes
    reach = record.reach(4)
    assert 1 > reach[0] > reach[-1] > 0
    predicted = predict(0, 0, 0, FREE_ROWS, [29], 0, reach).curve[4]
    assert predicted == pytest.approx(tokens / rounds, rel=0.12)
    assert predicted > 1.5


def test_a_block_head_pays_for_one_pass_and_drafts_no_further_than_its_slots():
    reach = [0.9, 0.6, 0.1]
    found = predict(0.9, 0.25, 0.5, FREE_ROWS, reach=reach, one_pass=True)
    assert found.curve == pytest.approx([1, *(tokens / 1.25 for tokens in (1.9, 2.5, 2.6))])
    assert (found.gamma, found.operations) == (3, pytest.approx((0.5 + 4) / 2.6))
    assert predict(0.9, 0.25, 0.5, FREE_ROWS, reach=reach).gamma == 2
