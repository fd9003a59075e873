"""From a draft model's logits to what it says of the target's next token.

`back` has the target's token for each of the draft model's, and `history` is all tokens before the position.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import Top
from forerun.decoding.sampling import Sampler
from forerun.drafting.bridge import NO_TOKEN
from forerun.drafting.priors import ModelEvidence
from forerun.errors import ForerunError

CANDIDATES = 8


def evidence(
    top: Top, back: NDArray[np.int32], sampler: Sampler, history: Sequence[int]
) -> dict[int, ModelEvidence]:
    pooled: dict[int, float] = {}
    for token, logit in zip(back[top.ids].tolist(), top.logits.tolist(), strict=True):
        if token != NO_TOKEN:
            pooled[token] = np.logaddexp(pooled[token], logit) if token in pooled else logit
    if not math.isfinite(top.log_total) or not pooled:
        return {}
    ids, own = np.array(list(pooled), np.int32), np.array(list(pooled.values()), np.float32)
    scores = (sampler.imitate(ids, own, history) - top.log_total).tolist()
    rest = math.log(max(1e-4, 1 - float(np.exp(top.logits - top.log_total).sum())))
    best, heat = max(scores), sampler.settings.temperature
    return {
        token: ModelEvidence(score - best, best, rest, heat * max(1.0, heat))
        for token, score in zip(pooled, scores, strict=True)
        if math.isfinite(score)
    }


def distribution(
    logits: NDArray[np.float32], back: NDArray[np.int32], sampler: Sampler, history: Sequence[int]
) -> NDArray[np.float64] | None:
    """The paper's q. None if the logits are not sound, or if every token is banned."""
    row = logits.astype(np.float64)
    if not np.isfinite(row.max()):
        return None
    # Several tokens may suggest the same one. Slot 0 takes those that suggest none.
    mass = np.bincount(back - NO_TOKEN, np.exp(row - row.max()), sampler.vocab_size + 1)
    pooled = np.log(np.maximum(mass[1:], np.finfo(np.float64).tiny)) + row.max()
    with suppress(ForerunError):  # The target may never walk here, and fails by itself if it does.
        return sampler.distribution(pooled.astype(np.float32), history)
    return None
