"""A draft function that returns q, and one that is named as FILE.py:FUNCTION."""

import sys

import numpy as np
import pytest
import torch
from support.table import TableModel, decode

import forerun
from forerun import ForerunError
from forerun.decoding import rules
from forerun.decoding.request import DraftSettings

TARGET, PROMPT = TableModel(4), [1, 2, 3]
CHAIN = {"draft": DraftSettings(3, sampled=True), "rule": rules.rejection}


def own_p(ids):
    weights = np.exp(TARGET.logits(tuple(ids)))
    return weights / weights.sum()


@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"temperature": 0.6, "top_k": 2}])
@pytest.mark.parametrize("way", [CHAIN, {"draft": DraftSettings(3)}], ids=["rejection", "coupled"])
def test_the_targets_own_p_as_q_is_always_accepted_under_any_settings(way, settings):
    stats = decode(TARGET, PROMPT, 41, function=own_p, **way, **settings).outcome
    assert (stats.drafted, stats.accepted) == (30, 30)


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda q: q.astype(np.float32),
        lambda q: dict(enumerate(q)),
        lambda q: {np.int64(token): q[token] for token in (3, 1, 2)},
        lambda q: [0, *q[1:]],
        lambda q: torch.tensor(q, dtype=torch.bfloat16, requires_grad=True),
        lambda q: q * 1.005,
    ],
)
def test_every_form_of_one_q_gives_the_seeds_reply(form):
    q = np.array([0, 0.5, 0.125, 0.375])
    expected, found = (
        decode(TARGET, PROMPT, 30, function=lambda ids, given=given: given, temperature=1, **CHAIN)
        for given in (q, form(q))
    )
    assert (found.tokens, found.outcome.accepted) == (expected.tokens, expected.outcome.accepted)
    assert found.outcome.accepted


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor, lambda ids: range(1, 10**12)])
def test_token_ids_are_asked_for_once_in_a_round(form):
    calls, target = [], TableModel(99)
    run = decode(target, PROMPT, 9, function=lambda ids: calls.append(ids) or form([1, 2, 3]), **CHAIN)
    assert run.outcome.drafted > len(calls) == run.outcome.target_passes - 1


@pytest.mark.parametrize("nothing", [[], {}, np.array([])])
def test_a_function_may_stop_after_a_q(nothing):
    run = decode(TARGET, PROMPT, 22, function=lambda ids: nothing if len(ids) % 2 else own_p(ids), **CHAIN)
    assert (run.outcome.drafted, run.outcome.accepted) == (10, 10)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([0.5, 0.5], r"shape \(2,\); q must have the shape \(4,\)"),
        (np.full((2, 4), 0.25), r"shape \(2, 4\)"),
        ([1.5, -0.5, 0, 0], "q is -0.5 for token 1; return probabilities, not logits"),
        ([0.5, 0.5, np.nan, 0], "q is nan for token 2"),
        ([0.5, np.inf, 0, 0], "adds up to inf"),
        (np.zeros(4), "adds up to 0;"),
        ({3: -1.0, 2: 2.0}, "q is -1 for token 3"),
        ({1: 3, 2: 4}, "adds up to 7;"),
        ({4: 1.0}, "returned 4; token ids run from 0 to 3"),
        ({-1: 1.0}, "returned -1"),
        ({"a": 1.0}, "a dict from token ids to probabilities"),
        ({1: "much"}, "a dict from token ids to probabilities"),
        (([1], np.full(4, 0.25)), "it must return a list of token ids, or q"),
        (0.5, "shape"),
    ],
)
def test_a_bad_q_is_refused_in_one_line(answer, message):
    with pytest.raises(ForerunError, match=message) as raised:
        decode(TARGET, PROMPT, 5, function=lambda ids: answer, temperature=1, **CHAIN)
    assert "\n" not in str(raised.value)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_file_runs_as_a_module_that_may_import_its_neighbours(target, folder):
    (folder / "in").mkdir()
    (folder / "in" / "drafters_neighbour.py").write_text("TOKEN = 7")
    (folder / "in" / "mine.py").write_text(
        "from __future__ import annotations\n"
        "import dataclasses, drafters_neighbour\n"
        "@dataclasses.dataclass\nclass Guess:\n  token: int\n  def __call__(self, ids): return [self.token]\n"
        "guess = Guess(drafters_neighbour.TOKEN)\n"
        "if __name__ == '__main__': raise SystemExit\n"
    )
    reply = forerun.load(target, draft="in/mine.py:guess").generate(
        "a", max_tokens=3, draft_tokens=1, trace=True
    )
    assert [node.token_id for node in reply.trace[0].tree] == [7]


@pytest.mark.parametrize(
    ("text", "draft", "message"),
    [
        ("", "absent.py:f", "Cannot read absent.py"),
        ("", "~absent/mine.py:f", "Cannot read ~absent/mine.py"),
        ("", "mine.py", "write it as FILE.py:FUNCTION"),
        ("", "mine.py:", "write it as FILE.py:FUNCTION"),
        ("f = 3", "mine.py:f", "mine.py has no function f"),
        ("def f(:", "mine.py:f", r"Running mine.py failed with SyntaxError.*'mine.py', 1"),
        ("\nimport absent", "mine.py:f", "ModuleNotFoundError.* at mine.py:2;"),
        ("import sys; sys.exit(0)", "mine.py:f", "failed with SystemExit"),
        ("def f(ids):\n  return ids[999]", "mine.py:f", "IndexError.* at mine.py:2;"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(target, folder, text, draft, message):
    (folder / "mine.py").write_text(text)
    with pytest.raises(ForerunError, match=message):
        forerun.load(target, draft=draft).generate("a", max_tokens=3, draft_tokens=1)
