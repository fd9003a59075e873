"""Guesses from a quantized copy of the target, which runs on the target's own cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import KVCache
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.request import Request
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.small_model import SmallModel


class Twin(SmallModel):
    """Each round starts from a fork. So it reads no prompt, and its errors never outlast a round."""

    hit_rates = (0.88, 0.1, 0.02)

    def __init__(self, prefixes: PrefixCache, request: Request) -> None:
        super().__init__(prefixes, request.sampler)
        self._request = request

    @property
    def unread(self) -> int:
        return 1

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        self.close()
        self._tokens = self._view = list(tokens)
        self._tree, self._lengths = tree, {ROOT: len(tokens)}

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._cache, self._rows = None, {}

    def _open(self) -> KVCache:
        assert self._request.cache is not None
        return self._request.cache.fork(len(self._view) - 1)

    def _fitted(self, scores: NDArray[np.float64], rest: float) -> NDArray[np.float64]:
        """It is wrong only where its best tokens are close."""
        odds: NDArray[np.float64] = 2.3 * (scores - scores.max()) + 5.8
        return odds
