"""Our own elementary functions are nearly as exact as the C library's."""

import math

import numpy as np
import pytest

from forerun import numerics


def test_the_exponential_and_the_logarithm_err_by_a_few_units_in_the_last_place():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-708, 709, 10_000), rng.normal(0, 1, 10_000), rng.normal(0, 1e-9, 100)])
    np.testing.assert_array_max_ulp(numerics.exp(x), np.exp(x), 4)
    y = np.append(np.exp(x), [5e-324, 1e-310])
    np.testing.assert_array_max_ulp(numerics.log(y), np.log(y), 4)


def test_the_ends_of_their_ranges():
    ends = [-np.inf, -709, 0, 710, np.inf, np.nan]
    np.testing.assert_equal(numerics.exp(ends), [0, 0, 1, np.inf, np.inf, np.nan])
    np.testing.assert_equal(numerics.log([-1, 0, 1, np.inf, np.nan]), [np.nan, -np.inf, 0, np.inf, np.nan])


@pytest.mark.parametrize("size", [0, 7, 8, 1003])
def test_a_total_has_every_element(size):
    values = np.random.default_rng(1).uniform(1, 2, 2 * size)[::2]
    assert numerics.total(values) == pytest.approx(math.fsum(values), rel=1e-14)


def test_of_equal_scores_the_earlier_are_the_best():
    scores = np.zeros(1000)
    scores[[900, 40]], scores[500] = 1, 2
    assert [numerics.best(scores, count) for count in (0, 2, 5)] == [[], [500, 40], [500, 40, 900, 0, 1]]
