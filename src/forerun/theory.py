"""The formulas of Leviathan, Kalman and Matias (2023), section 3.

`alpha` is the chance that a draft token is accepted, `gamma` the number of draft tokens in a round, and `c`
the cost of a drafter's pass over a target's. They take draft tokens to be independent, and extra rows to cost
no time.
"""

import math
from bisect import bisect_left
from numbers import Integral, Real

from forerun.errors import ForerunError, must_be

__all__ = ["best_gamma", "expected_tokens", "operations", "speedup"]


def expected_tokens(alpha: float, gamma: int) -> float:
    """The mean number of tokens that one pass of the target gives."""
    if not isinstance(alpha, Real) or not 0 <= alpha <= 1:
        raise must_be("alpha", alpha, "a number from 0 to 1")
    if not isinstance(gamma, Integral) or gamma < 0:
        raise must_be("gamma", gamma, "a whole number of at least 0")
    return float(gamma + 1 if alpha == 1 else (1 - alpha ** (gamma + 1)) / (1 - alpha))


def speedup(alpha: float, gamma: int, c: float) -> float:
    """Over plain decoding. `c` is the ratio of times."""
    return expected_tokens(alpha, gamma) / (gamma * _cost(c) + 1)


def operations(alpha: float, gamma: int, c: float) -> float:
    """The arithmetic for a token, over that of plain decoding. Here `c` is the ratio of operations."""
    tokens = expected_tokens(alpha, gamma)
    return (gamma * _cost(c) + gamma + 1) / tokens


def best_gamma(alpha: float, c: float) -> int:
    """The least `gamma` with the highest speed-up. It is 0 where no drafting pays."""

    def past_the_peak(gamma: int) -> bool:
        # The speed-up falls once the next draft token adds fewer tokens for its time than the round makes.
        return speedup(alpha, gamma, c) * c >= alpha ** (gamma + 1)

    if past_the_peak(0):
        return 0
    if c == 0 or alpha == 1:
        raise ForerunError(
            f"At alpha={alpha} and c={c} every further draft token gains, so no gamma is best; "
            "give an alpha below 1 and a c above 0."
        )
    return bisect_left(range(2**62), True, key=past_the_peak)


def _cost(c: float) -> float:
    if not isinstance(c, Real) or not 0 <= c < math.inf:
        raise must_be("c", c, "a finite number of at least 0")
    return float(c)
