"""The formulas of Leviathan, Kalman and Matias (2023), section 3.

`alpha` is the chance that a draft token is accepted, `gamma` the number of draft tokens in a round, and `c`
the cost of a drafter's pass over a target's. They take draft tokens to be independent, and extra rows to cost
no time. Arrays broadcast as in NumPy, and plain numbers give a plain number.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.errors import ForerunError, must_be

__all__ = ["best_gamma", "expected_tokens", "operations", "speedup"]

_Floats: TypeAlias = NDArray[np.float64]
_Result: TypeAlias = Any  # a number for numbers, and else an array
_RANGES: dict[str, tuple[str, Callable[[_Floats], NDArray[np.bool_]]]] = {
    "alpha": ("a number from 0 to 1", lambda alpha: alpha <= 1),
    "gamma": ("a whole number of at least 0", lambda gamma: np.isfinite(gamma) & (gamma == np.floor(gamma))),
    "c": ("a finite number of at least 0", np.isfinite),
}


def expected_tokens(alpha: ArrayLike, gamma: ArrayLike) -> _Result:
    """The mean number of tokens that one pass of the target gives."""
    return _result(_tokens(*_checked(alpha=alpha, gamma=gamma)))


def speedup(alpha: ArrayLike, gamma: ArrayLike, c: ArrayLike) -> _Result:
    """Over plain decoding. `c` is the ratio of times."""
    return _result(_speedup(*_checked(alpha=alpha, gamma=gamma, c=c)))


def operations(alpha: ArrayLike, gamma: ArrayLike, c: ArrayLike) -> _Result:
    """The arithmetic for a token, over that of plain decoding. Here `c` is the ratio of operations."""
    alpha, gamma, c = _checked(alpha=alpha, gamma=gamma, c=c)
    return _result((gamma * c + gamma + 1) / _tokens(alpha, gamma))


def best_gamma(alpha: ArrayLike, c: ArrayLike) -> _Result:
    """The least `gamma` with the highest speed-up. It is 0 where no drafting pays."""
    alpha, c = _checked(alpha=alpha, c=c)
    if (endless := (alpha > c) & ((c == 0) | (alpha == 1))).any():
        raise ForerunError(
            f"At alpha={alpha[endless][0]:g} and c={c[endless][0]:g} every further draft token gains, "
            "so no gamma is best; give an alpha below 1 and a c above 0."
        )
    low, high = np.zeros(alpha.shape, np.int64), np.where(alpha > c, 2**62, 0)
    while (low < high).any():
        gamma = (low + high) // 2
        # The speed-up falls once the next draft token adds fewer tokens for its time than the round makes.
        past_the_peak = _speedup(alpha, gamma.astype(np.float64), c) * c >= alpha ** (gamma + 1)
        low, high = np.where(past_the_peak, low, gamma + 1), np.where(past_the_peak, gamma, high)
    return _result(high)


def _tokens(alpha: _Floats, gamma: _Floats) -> _Floats:
    with np.errstate(invalid="ignore"):
        return np.where(alpha == 1, gamma + 1, (1 - alpha ** (gamma + 1)) / (1 - alpha))


def _speedup(alpha: _Floats, gamma: _Floats, c: _Floats) -> _Floats:
    return _tokens(alpha, gamma) / (gamma * c + 1)


def _result(values: NDArray[Any]) -> _Result:
    return values if values.ndim else values.item()


def _checked(**given: ArrayLike) -> tuple[_Floats, ...]:
    arrays = {name: _in_range(name, value) for name, value in given.items()}
    try:
        return np.broadcast_arrays(*arrays.values())
    except ValueError as error:
        shapes = " and ".join(f"{name} {array.shape}" for name, array in arrays.items() if array.ndim)
        raise ForerunError(
            f"The shapes of {shapes} do not broadcast; for a grid, give one of them as array[:, None]."
        ) from error


def _in_range(name: str, value: ArrayLike) -> _Floats:
    expected, holds = _RANGES[name]
    try:
        array = np.asarray(float(value) if isinstance(value, Real) else value)
        numbers = array.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, OverflowError) as error:
        raise must_be(name, value, f"{expected}, or an array of such") from error
    if (wrong := ~((numbers >= 0) & holds(numbers))).any():
        raise must_be(f"An element of {name}" if array.ndim else name, array[wrong][0].item(), expected)
    return numbers
