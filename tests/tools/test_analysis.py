import itertools
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
from support import tiny
from support.architectures import build

import forerun
from forerun import theory
from forerun.cli.flags import ModelFlags
from forerun.decoding.trace import DraftToken, Round
from forerun.tools.analyze import analysis, measures
from forerun.tools.analyze.acceptance import Acceptance, acceptance
from forerun.tools.analyze.analysis import analyze, steps
from forerun.tools.analyze.prediction import predict
from forerun.tools.bench.prompts import Case

CASES = [Case(1, "", "the cat sat on the mat"), Case(2, "", "hello there")]
SETTINGS = {"max_tokens": 12, "temperature": 0.0}
ROWS = [1 + 0.1 * rows for rows in range(13)]


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """A T5 and its drafter, on a clock where a pass costs 10 and 1, and each encoded row as much again."""
    for name, blur in ("target", 0.0), ("drafter", 0.02):
        build("t5", blur=blur, vocab_size=259).save_pretrained(tmp_path / name)
        tiny.save_tokenizer(tmp_path / name)
    frontend = ModelFlags(str(tmp_path / "target"), draft=str(tmp_path / "drafter")).load()
    state = SimpleNamespace(frontend=frontend, now=0.0, encoded=Counter())
    run = type(frontend.engine).run

    def counted(engine, batch):
        before, outputs = sum(rows.kv_cache.unencoded for rows in batch), run(engine, batch)
        encoded = before - sum(rows.kv_cache.unencoded for rows in batch)
        state.encoded["target" if engine is frontend.engine else "drafter"] += encoded
        state.now += (10 if engine is frontend.engine else 1) * (encoded + any(rows.tokens for rows in batch))
        return outputs

    monkeypatch.setattr(type(frontend.engine), "run", counted)
    monkeypatch.setattr(measures, "time", SimpleNamespace(perf_counter=lambda: state.now))
    state.rows = sum(len(frontend.tokenize(case.prompt, {}, must_fit=True)) for case in CASES)
    with closing(frontend):
        yield state


def analyzed(pair, advance=lambda done: None):
    return analyze({"small": pair.frontend}, SETTINGS, CASES, advance)


def test_the_targets_encoder_runs_once_for_each_prompt_and_the_drafters_in_each_reply(pair, monkeypatch):
    monkeypatch.setattr(analysis, "predict", lambda *given, **named: predict(0.9, 0.01, 0, ROWS))
    [verdict] = analyzed(pair).drafters
    assert verdict.measured_tokens_per_pass > 1
    assert pair.encoded["target"] == pair.rows
    assert pair.encoded["drafter"] >= 2 * pair.rows


def test_the_drafters_encoder_counts_as_prefill_and_not_in_c(pair):
    found = analyzed(pair)
    [verdict] = found.drafters
    assert found.positions == 2 * 10
    assert verdict.c == pytest.approx(0.1)
    assert verdict.prefill == pytest.approx(0.1 * pair.rows / len(CASES))
    assert verdict.machine == predict(verdict.alpha, verdict.c, 1, found.row_costs, [11, 11], verdict.prefill)


def test_algorithm_1_is_not_timed_at_a_gamma_of_0(pair, monkeypatch):
    monkeypatch.setattr(analysis, "predict", lambda *given, **named: predict(0.1, 0.9, 0, ROWS))
    done = []
    [verdict] = analyzed(pair, done.append).drafters
    assert (verdict.measured, verdict.measured_tokens_per_pass) == (1, 1)
    assert sum(done) == steps(1, len(CASES))


def test_one_load_serves_several_analyses(pair):
    assert analyzed(pair).drafters[0].alpha == analyzed(pair).drafters[0].alpha


@pytest.mark.parametrize("gamma", [1, 3, 8])
def test_a_short_reply_pays_for_its_whole_last_round_and_the_drafters_prefill(gamma):
    alpha, length, rounds = 0.7, 6, 0.0
    for accepted in itertools.product([True, False], repeat=length):
        chance, place = alpha ** sum(accepted) * (1 - alpha) ** (length - sum(accepted)), 0
        while place < length:
            place += 1 + len(list(itertools.takewhile(bool, accepted[place : place + gamma])))
            rounds += chance
    curve = predict(alpha, 0.05, 0, ROWS, [length], 2.0).curve
    assert curve[gamma] == pytest.approx(length / (2 + rounds * (0.05 * gamma + ROWS[gamma])))
    assert curve[0] == 1


def test_long_replies_approach_the_papers_formula():
    curve = predict(0.7, 0.05, 0, [1.0] * 9, [5000], 2.0).curve
    assert curve == pytest.approx([theory.speedup(0.7, gamma, 0.05) for gamma in range(9)], rel=0.002)


def test_the_sweep_times_each_gamma_once_and_the_best_among_them(pair, monkeypatch):
    monkeypatch.setattr(analysis, "predict", lambda *given, **named: predict(0.5, 0.05, 0, ROWS))
    done, best = [], predict(0.5, 0.05, 0, ROWS).gamma
    [verdict] = analyze({"small": pair.frontend}, SETTINGS, CASES, done.append, [4, 0, 1, 4]).drafters
    assert [run.gamma for run in verdict.sweep] == [1, best, 4]
    assert verdict.measured == verdict.sweep[1].speedup
    assert sum(done) == steps(1, len(CASES), 4)


def test_a_draft_token_is_tried_only_where_the_target_chose_after_its_parent():
    def node(parent, depth, source):
        return DraftToken(0, "", parent, depth, source, 0.25, None)

    tree = [node(None, 1, "a"), node(None, 1, "b"), node(0, 2, "a"), node(1, 2, "a")]
    went_on, ended = (Round(1, [0] * count, [], tree, [0], 0, 0) for count in (2, 1))
    found = acceptance([went_on, ended], lambda token: token.source, ["c"])
    assert found == {"a": Acceptance(6, 3, 2, 0.75), "b": Acceptance(2, 2, 0, 0.5), "c": Acceptance()}


def test_a_function_is_measured_by_what_it_returns(target):
    case, settings = Case(1, "", "hello"), {"max_tokens": 26, "temperature": 0.0}
    with forerun.load(target) as model:
        length, reply = len(model.tokenize(case.prompt)), model.generate(case.prompt, **settings)
    two_right = tiny.oracle(length, reply.token_ids, 2, 4)
    functions = {"ids": two_right, "q": lambda ids: {two_right(ids)[0]: 0.9, tiny.END: 0.1}}
    drafters = dict(zip(functions, ModelFlags(str(target)).load_each([*functions.values()]), strict=True))
    ids, q = analyze(drafters, settings, [case], lambda done: None, [4]).drafters
    assert (ids.alpha, ids.reach, ids.one_pass) == (1, [1, 1, *[0] * 10], True)
    assert (q.alpha, q.reach, q.one_pass) == (1, [], False)
    [by_ids], [by_q] = ([run for run in each.sweep if run.gamma == 4] for each in (ids, q))
    assert (by_ids.formula_tokens, by_ids.tokens_per_pass) == (3, 25 / 9)
    assert (by_q.formula_tokens, by_q.tokens_per_pass) == (5, 5)
    assert [each.accepted / each.tried for each in ids.by_depth[:3]] == [1, 1, 0]
    assert (ids.by_depth[3].tried, ids.by_source.keys() >= {"function", "lookup"}) == (0, True)
