"""Reuse of the last sequence's cache, so that a chat does not read its earlier turns again."""

from collections.abc import Sequence

from forerun.decoding.engine import Cache, EncoderInput, Engine


class PrefixCache:
    """Holds one cache between requests. Invariant kernels make a hit the same bits as a miss."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._tokens: Sequence[int] = ()
        self._source: EncoderInput | None = None
        self._cache: Cache | None = None

    def take(self, tokens: Sequence[int], source: EncoderInput | None = None) -> Cache:
        """A cache of a prefix of `tokens`. It lacks at least the last, whose logits are needed."""
        if self._cache is None or source != self._source:
            return self.engine.open(source)
        pairs = list(zip(self._tokens, tokens[:-1], strict=False))
        cache = self._cache.fork(next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs)))
        self.clear()
        return cache

    def give(self, cache: Cache, tokens: Sequence[int], source: EncoderInput | None = None) -> None:
        """Take over a cache that has kept a prefix of `tokens`."""
        self.clear()
        self._cache, self._tokens, self._source = cache, tokens[: cache.length], source

    def clear(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._cache, self._tokens, self._source = None, (), None
