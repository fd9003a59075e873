"""Reuse of the last sequence's cache, so that a chat does not read its earlier turns again."""

from collections.abc import Sequence

from forerun.decoding.engine import Cache, Engine


class PrefixCache:
    """Holds one cache between requests. Invariant kernels make a hit the same bits as a miss."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._tokens: Sequence[int] = ()
        self._cache: Cache | None = None

    def take(self, tokens: Sequence[int]) -> Cache:
        """A cache of a prefix of `tokens`. It lacks at least the last, whose logits are needed."""
        if self._cache is None:
            return self.engine.open()
        pairs = list(zip(self._tokens, tokens[:-1], strict=False))
        cache = self._cache.fork(next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs)))
        self.clear()
        return cache

    def give(self, cache: Cache, tokens: Sequence[int]) -> None:
        """Take over a cache that has kept a prefix of `tokens`."""
        self.clear()
        self._cache, self._tokens = cache, tokens[: cache.length]

    def clear(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._cache, self._tokens = None, ()
