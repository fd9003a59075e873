"""Calling a draft function of the user's, and checking what it returns."""

import operator
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.errors import ForerunError, brief

DraftFunction = Callable[[list[int]], Iterable[int] | Iterable[float] | Mapping[int, float]]

MAX_CHAIN = 64
_TOLERANCE = 0.01  # of the sum of q, which may have been computed in 16 bits
_FORMS = "a list of token ids, or q as an array of floats or a dict from token ids to probabilities"


@dataclass(frozen=True)
class Support:
    """The tokens to which a q gives any probability, in order."""

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]


def ask(function: DraftFunction, ids: list[int], vocab_size: int) -> tuple[int, ...] | Support:
    """The draft tokens that follow `ids`, or the distribution of the next one."""
    try:
        answer = _evaluated(function(ids))
    except Exception as error:
        raise ForerunError(f"The draft function failed with {described(error)}; correct it.") from error
    try:
        if isinstance(answer, Mapping) and answer:
            tokens = np.array(_checked_ids(answer, vocab_size))
            q, order = np.fromiter(answer.values(), np.float64), tokens.argsort()
            return _checked_q(tokens[order], q[order])
        if (array := np.asarray(answer)).dtype.kind != "f" or not array.size:
            return _checked_ids(islice(answer, MAX_CHAIN), vocab_size)
    except (TypeError, ValueError, OverflowError) as error:
        shown = " ".join(brief(answer).split())
        raise ForerunError(f"The draft function returned {shown}; it must return {_FORMS}.") from error
    if array.shape != (vocab_size,):
        raise ForerunError(
            f"The draft function returned floats of shape {array.shape}; q must have the shape "
            f"({vocab_size},), for the next token only, and token ids must be integers."
        )
    return _checked_q(np.arange(vocab_size), array.astype(np.float64))


def described(error: BaseException) -> str:
    """With the line of the user's own code that was called, since a command prints no traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    places = [f" at {each.filename}:{each.lineno}" for each in frames if not each.filename.startswith("<")]
    return repr(error) + "".join(places[:1])


def _evaluated(answer: Any) -> Any:
    """A generator runs only now, and may be endless. A tensor may be on any device, or need gradients."""
    if isinstance(answer, list | tuple | np.ndarray | Mapping | str) or not isinstance(answer, Iterable):
        return answer
    return answer.tolist() if hasattr(answer, "tolist") else list(islice(answer, MAX_CHAIN))


def _checked_ids(tokens: Iterable[Any], vocab_size: int) -> tuple[int, ...]:
    ids = tuple(map(operator.index, tokens))
    for token in ids:
        if not 0 <= token < vocab_size:
            raise ForerunError(
                f"The draft function returned {token}; token ids run from 0 to {vocab_size - 1}."
            )
    return ids


def _checked_q(ids: NDArray[np.intp], q: NDArray[np.float64]) -> Support:
    if not (sound := q >= 0).all():
        raise ForerunError(
            f"The draft function's q is {q[~sound][0]:g} for token {ids[~sound][0]}; "
            "return probabilities, not logits."
        )
    if abs((total := q.sum()) - 1) > _TOLERANCE:
        raise ForerunError(f"The draft function's q adds up to {total:g}; make it add up to 1.")
    return Support(ids[q > 0].astype(np.int32), numerics.log(q[q > 0] / total).astype(np.float32))
