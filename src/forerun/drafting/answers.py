"""Calling a draft function of the user's, and checking what it returns."""

import operator
import traceback
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError, brief

DraftFunction = Callable[[list[int]], Iterable[int] | Iterable[float] | Mapping[int, float]]

MAX_CHAIN = 64
_TOLERANCE = 0.01  # of the sum of q, which may have been computed in 16 bits
_FORMS = "a list of token ids, or q as an array of floats or a dict from token ids to probabilities"


def ask(function: DraftFunction, ids: list[int], vocab_size: int) -> tuple[int, ...] | NDArray[np.float64]:
    """The draft tokens that follow `ids`, or the distribution of the next one."""
    try:
        answer: Any = function(ids)
        if hasattr(answer, "tolist") and not isinstance(
            answer, np.ndarray
        ):  # a tensor, of any type or device
            answer = answer.tolist()
        elif isinstance(answer, Iterable) and not isinstance(
            answer, list | tuple | np.ndarray | Mapping | str
        ):
            answer = list(islice(answer, MAX_CHAIN))  # a generator runs only now
    except Exception as error:
        raise ForerunError(f"The draft function failed with {described(error)}; correct it.") from error
    try:
        if isinstance(answer, Mapping):
            q = np.zeros(vocab_size)
            q[list(_checked_ids(answer, vocab_size))] = list(answer.values())
            return _checked_q(q, vocab_size) if answer else ()
        if (array := np.asarray(answer)).dtype.kind == "f" and array.size:
            return _checked_q(array.astype(np.float64), vocab_size)
        return _checked_ids(islice(answer, MAX_CHAIN), vocab_size)
    except (TypeError, ValueError, OverflowError) as error:
        shown = " ".join(brief(answer).split())
        raise ForerunError(f"The draft function returned {shown}; it must return {_FORMS}.") from error


def described(error: BaseException) -> str:
    """With the line of the user's own code that was called, since a command prints no traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    places = [f" at {each.filename}:{each.lineno}" for each in frames if not each.filename.startswith("<")]
    return repr(error) + "".join(places[:1])


def _checked_ids(tokens: Iterable[Any], vocab_size: int) -> tuple[int, ...]:
    ids = tuple(map(operator.index, tokens))
    for token in ids:
        if not 0 <= token < vocab_size:
            raise ForerunError(
                f"The draft function returned {token}; token ids run from 0 to {vocab_size - 1}."
            )
    return ids


def _checked_q(q: NDArray[np.float64], vocab_size: int) -> NDArray[np.float64]:
    if q.shape != (vocab_size,):
        raise ForerunError(
            f"The draft function returned floats of shape {q.shape}; q must have the shape ({vocab_size},), "
            "for the next token only, and token ids must be integers."
        )
    if not (q >= 0).all():
        token = int((q >= 0).argmin())
        raise ForerunError(
            f"The draft function's q is {q[token]:g} for token {token}; return probabilities, not logits."
        )
    if abs((total := q.sum()) - 1) > _TOLERANCE:
        raise ForerunError(f"The draft function's q adds up to {total:g}; make it add up to 1.")
    return q / float(total)
