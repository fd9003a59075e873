"""The user's own logits processors. They may have state, so they see only the walked path."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError, brief, users_function

Floats: TypeAlias = NDArray[np.float64]
UserProcessor: TypeAlias = Callable[[list[int], Floats], object]


def apply_processors(processors: Sequence[UserProcessor], history: Sequence[int], scores: Floats) -> Floats:
    """None can lift a ban, so a grammar still holds. No array that the user sees is changed afterwards."""
    banned, scores = scores == -np.inf, scores.copy()
    for index, processor in enumerate(processors):
        name = f"logits_processors[{index}]"
        with users_function(name, "a list of ids, and the logits as a NumPy array of one dimension"):
            result = _array(returned := processor(list(history), scores))
        if result.dtype.kind not in "fiu":
            raise ForerunError(f"{name} returned {brief(returned, 40)}; return the logits, as numbers.")
        if result.shape != scores.shape:
            raise ForerunError(f"{name} returned the shape {result.shape}; return the shape {scores.shape}.")
        scores = result.astype(np.float64)
        scores[banned] = -np.inf
        if np.isnan(scores.max()):
            raise ForerunError(
                f"{name} returned NaN for token {np.isnan(scores).argmax()}; return -inf to ban a token, "
                "and allow for -inf among the logits that it gets."
            )
    return np.where(scores == np.inf, 0, -np.inf) if scores.max() == np.inf else scores


def _array(value: Any) -> NDArray[Any]:
    # NumPy cannot read a tensor that has a gradient, lies on a GPU or holds bf16.
    if hasattr(value, "detach") and value.is_floating_point():
        value = value.detach().cpu().double()
    return np.asarray(value)
