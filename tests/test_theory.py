"""The formulas against the tables of Leviathan, Kalman and Matias (2023), and against the loop."""

from fractions import Fraction

import numpy as np
import pytest
from support.table import TableModel, decode

from forerun import ForerunError, theory
from forerun.decoding import rules
from forerun.decoding.request import DraftSettings


@pytest.mark.parametrize(
    ("alpha", "gamma", "operations", "speedup"),
    [
        (0.6, 2, 1.53, 1.96),
        (0.7, 3, 1.58, 2.53),
        (0.8, 2, 1.23, 2.44),
        (0.8, 5, 1.63, 3.69),
        (0.9, 2, 1.11, 2.71),
        (0.9, 10, 1.60, 6.86),
    ],
)
def test_table_1(alpha, gamma, operations, speedup):
    assert round(theory.operations(alpha, gamma, 0), 2) == operations
    assert round(theory.speedup(alpha, gamma, 0), 2) == speedup


@pytest.mark.parametrize(
    ("alpha", "gamma", "c", "speedup"),
    [(0.75, 7, 0.02, 3.2), (0.8, 7, 0.04, 3.3), (0.62, 7, 0.02, 2.3), (0.65, 5, 0.02, 2.4)],
)
def test_table_4(alpha, gamma, c, speedup):
    assert theory.speedup(alpha, gamma, c) == pytest.approx(speedup, abs=0.1)


def test_the_ends_of_the_range():
    assert [theory.expected_tokens(alpha, 4) for alpha in (0, 1)] == [1, 5]
    assert theory.expected_tokens(0.75, 500) == pytest.approx(1 / (1 - 0.75))
    assert theory.speedup(0.5, 0, 3) == theory.operations(0.5, 0, 3) == 1
    assert theory.operations(1, 3, 0.5) == (1.5 + 4) / 4


@pytest.mark.parametrize("c", [0.003, 0.05, 0.3, 1, 2])
@pytest.mark.parametrize("alpha", [0, 0.04, 0.3, 0.62, 0.9, 0.99])
def test_the_best_gamma_beats_every_other_and_gains_just_if_alpha_exceeds_c(alpha, c):
    best, gains = theory.best_gamma(alpha, c), [theory.speedup(alpha, gamma, c) for gamma in range(999)]
    assert gains[best] == pytest.approx(max(gains), abs=1e-12)
    assert (best > 0) == (alpha > c)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: theory.expected_tokens(1.1, 2), "alpha is 1.1"),
        (lambda: theory.speedup(float("nan"), 2, 0), "alpha is nan"),
        (lambda: theory.speedup(0.5, 2.5, 0), "gamma is 2.5"),
        (lambda: theory.operations(0.5, 2, -1), "c is -1"),
        (lambda: theory.best_gamma("0.5", 0.1), "alpha is '0.5'"),
        (lambda: theory.best_gamma(0.5, 0), "no gamma is best"),
        (lambda: theory.best_gamma(1, 0.5), "no gamma is best"),
        (lambda: theory.best_gamma([0.5, 1], 0.25), "At alpha=1 and c=0.25"),
        (lambda: theory.speedup([0.5, 1.5], 2, 0), "An element of alpha is 1.5"),
        (lambda: theory.speedup(0.5, np.linspace(0, 1, 3), 0), "An element of gamma is 0.5"),
        (lambda: theory.speedup([0.5, None], 2, 0), r"alpha is \[0.5, None]"),
        (lambda: theory.speedup([0.1, 0.2], [1, 2, 3], 0), r"alpha \(2,\) and gamma \(3,\) do not broadcast"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ForerunError, match=cause):
        call()


@pytest.mark.parametrize(("blur", "gamma"), [(0.4, 6), (0.8, 3), (2.0, 2)])
def test_the_measured_tokens_a_round_agree_with_the_formula(blur, gamma):
    target, small, prompt = TableModel(30), TableModel(30, blur=blur), [1, 2, 3]

    overlaps, tokens, passes = [], 0, 0
    for seed in range(8):
        run = decode(
            target,
            prompt,
            500,
            seed=seed,
            draft=DraftSettings(gamma, sampled=True),
            small=small,
            rule=rules.rejection,
            temperature=1,
        )
        tokens, passes = tokens + len(run.tokens) - 1, passes + run.outcome.target_passes
        for length in range(1, len(run.tokens)):
            p, q = (np.exp(model.logits((*prompt, *run.tokens[:length]))) for model in (target, small))
            overlaps.append(np.minimum(p / p.sum(), q / q.sum()).sum())
    assert tokens / passes == pytest.approx(theory.expected_tokens(np.mean(overlaps), gamma), rel=0.04)


def test_arrays_broadcast_and_each_element_is_the_plain_numbers_result():
    alphas, gammas, costs = [0, 0.3, 0.8, 1], np.arange(3)[:, None], np.array([0, 0.1])[:, None, None]
    for formula in (theory.speedup, theory.operations):
        each = [[[formula(a, g, c) for a in alphas] for g in range(3)] for c in (0, 0.1)]
        assert formula(alphas, gammas, costs) == pytest.approx(np.array(each), rel=1e-14)
    assert theory.expected_tokens([0.5, 1], np.uint8([[1], [255]])).tolist() == [[1.5, 2], [2, 256]]
    assert theory.best_gamma([0, 0.3, 0.8], [[0.04], [0.5]]).tolist() == [[0, 2, 9], [0, 0, 2]]
    assert theory.best_gamma([], 0.1).shape == (0,)


def test_plain_numbers_give_plain_numbers():
    for alpha in (0.5, 1, np.float32(0.5), Fraction(1, 2)):
        results = (
            theory.expected_tokens(alpha, 2),
            theory.speedup(alpha, 2, 0),
            theory.operations(alpha, 2, 0),
        )
        assert [*map(type, (*results, theory.best_gamma(alpha, 1)))] == [float, float, float, int]
