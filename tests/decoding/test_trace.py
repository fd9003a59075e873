"""`trace=True`. The promise's test checks random traces against their replies."""

import pickle
import time
from itertools import islice

import pytest
from support import dflash, families, scripted, tiny
from support.traces import check_trace

import forerun
from forerun import ForerunError
from forerun.decoding.trace import DraftToken
from forerun.drafting import ledger
from forerun.drafting.candidates import Candidates
from forerun.drafting.costs import CostModel
from forerun.drafting.planner import Planner
from forerun.engines.cpu.engine import CpuEngine
from forerun.protocols.settings import line_settings, request_settings
from forerun.tools.batch.columns import require_no_misplaced_setting

WORDS = ["One", " two", " three", " four", " five", " six"]
ONE, TWO, THREE, FOUR, FIVE, SIX = range(tiny.END + 1, tiny.END + 7)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("counter"), WORDS)


@pytest.fixture
def clock(monkeypatch):
    """Only what a test adds takes time, and each pass takes a second."""
    now, run = [0.0], CpuEngine.run

    def timed(engine, batch):
        now[0] += 1
        return run(engine, batch)

    monkeypatch.setattr(CpuEngine, "run", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


@pytest.fixture
def eager(monkeypatch, clock):
    """The planner drafts from the first round on, and always tries the draft model."""
    monkeypatch.setattr(Planner, "_retries", lambda self, plan: not plan.used_model)
    monkeypatch.setattr(CostModel, "needs_timing", lambda self, rows: False)
    monkeypatch.setattr(ledger, "_FIRST_CREDIT", 10)


def test_a_round_has_its_tree_its_path_and_its_times(counter, clock):
    def guess(ids):
        clock[0] += 0.25
        return {ONE: [TWO, THREE, SIX], FOUR: [FIVE, SIX, tiny.END]}[ids[-1]]

    reply = forerun.load(counter, draft=guess).generate("Count.", draft_tokens=3, trace=True)
    first, last = reply.trace
    chance = first.tree[0].chance
    assert first.tree == [
        DraftToken(TWO, " two", None, 1, "function", chance, None),
        DraftToken(THREE, " three", 0, 2, "function", chance, None),
        DraftToken(SIX, " six", 1, 3, "function", chance, None),
    ]
    assert (first.position, first.accepted, first.tokens) == (1, [0, 1], [" two", " three", " four"])
    assert (last.position, last.accepted, last.token_ids) == (4, [0, 1, 2], [FIVE, SIX, tiny.END])
    assert {(each.draft_seconds, each.verify_seconds) for each in reply.trace} == {(0.25, 1)}
    assert pickle.loads(pickle.dumps(reply)) == reply
    check_trace(reply)


def test_a_planned_token_names_all_who_proposed_it(counter, eager):
    model = forerun.load(counter, draft=counter)
    both, alone = (model.generate(prompt, trace=True).trace[0].tree[0] for prompt in ([ONE, TWO, 5], [5]))
    assert (both.token, both.source, alone.token, alone.source) == (" two", "lookup+model", " two", "model")
    assert 0.5 < min(both.chance, alone.chance) < 1


def test_a_grammar_and_a_head_are_sources(eager):
    target = families.saved("llama3")
    model = forerun.load(target, draft=dflash.random_head("dspark", target))

    def sources(**settings):
        rounds = model.generate("hi", max_tokens=12, trace=True, **settings).trace
        return {name for each in rounds for node in each.tree for name in node.source.split("+")}

    assert sources(draft_tokens=2) == {"head"}
    assert "forced" in sources(schema={"const": "abcdefgh"})


def test_a_drawn_token_has_the_probability_that_it_was_drawn_with(target):
    q = {5: 0.25, 6: 0.75}
    model = forerun.load(target, draft=lambda ids: q)
    reply = model.generate("hi", max_tokens=9, rule="rejection", temperature=1, seed=0, trace=True)
    drawn = {node.token_id: node.q for each in reply.trace for node in each.tree}
    assert drawn == pytest.approx(q)
    check_trace(reply)


def test_without_a_trace_nothing_is_recorded(counter, eager, monkeypatch):
    monkeypatch.delattr(Candidates, "proposal")
    reply = forerun.load(counter, draft=counter).generate("Count.")
    assert reply.trace is None
    assert reply.stats.accepted


def test_a_stream_that_is_left_early_has_the_rounds_that_were_read_and_its_colours(counter):
    model = forerun.load(counter, draft=lambda ids: [ids[-1] + 1])
    with model.stream("Count.", draft_tokens=1, trace=True) as stream:
        assert [piece.text for piece in islice(stream, 4)] == WORDS[:4]
    assert [each.tokens for each in stream.reply.trace] == [WORDS[1:3]]
    assert stream.reply._repr_html_().count("background") == 2


def test_plain_decoding_has_empty_trees_and_a_single_token_no_round(counter):
    model = forerun.load(counter)
    assert [each.tree for each in model.generate("Count.", speculate=False, trace=True).trace] == [[]] * 6
    assert model.generate("Count.", max_tokens=1, trace=True).trace == []


def test_a_trace_neither_follows_beams_nor_turns_the_checkpoints_off(tmp_path):
    model = forerun.load(tiny.save(tmp_path, generation={"num_beams": 2}))
    for settings in ({}, {"num_beams": 3}):
        with pytest.raises(ForerunError, match="cannot follow beam search"):
            model.generate("hi", trace=True, **settings)
    check_trace(model.generate("hi", trace=True, num_beams=1, max_tokens=3))


@pytest.mark.parametrize("name", ["trace", "traces"])
def test_the_name_stays_free_for_a_column_or_a_gateways_metadata(name):
    require_no_misplaced_setting({name: "First, ..."})
    assert line_settings({name: "First, ..."}) == request_settings({name: {"id": "a"}}, "chat") == {}
