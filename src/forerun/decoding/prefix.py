"""Reuse of caches, so that no request reads again what another has read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import Cache, EncoderInput, Engine
from forerun.decoding.memory import Memory, slots

_MAX_ENTRIES = 32


def shared_length(a: NDArray[np.int64], b: NDArray[np.int64]) -> int:
    return int(np.append(a[: len(b)] != b[: len(a)], True).argmax())


@dataclass(frozen=True, eq=False)
class Entry:
    cache: Cache
    tokens: NDArray[np.int64]
    source: EncoderInput | None

    @classmethod
    def of(cls, cache: Cache, tokens: Sequence[int], source: EncoderInput | None) -> Self:
        """`cache` has kept a prefix of `tokens`."""
        return cls(cache, np.array(tokens[: cache.length], np.int64), source)


class PrefixCache:
    """Holds the caches of finished requests. Invariant kernels make a hit the same bits as a miss."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._entries: list[Entry] = []  # the longest unused first

    def held(self, memory: Memory) -> int:
        traits = self.engine.traits
        return sum(memory.cost(slots(entry.cache.length, entry.source, traits), 0) for entry in self._entries)

    def shared(self, tokens: Sequence[int], source: EncoderInput | None) -> int:
        """The longest prefix that an entry has, whether or not its cache reaches back there."""
        return max(self._matches(tokens, source).values(), default=0)

    def take(
        self, tokens: Sequence[int], source: EncoderInput | None = None, live: Iterable[Entry] = ()
    ) -> Cache:
        """A cache of a prefix of `tokens`. It lacks at least the last, whose logits are needed.

        `live` are the caches of running requests, which serve as well.
        """
        if not (matches := self._matches(tokens[:-1], source, live)):
            return self.engine.open(source)
        best = max(matches, key=lambda entry: entry.cache.reach(matches[entry]))
        cache = best.cache.fork(matches[best])
        if cache.length:
            self._entries.sort(key=lambda entry: entry is best)
        return cache

    def give(self, cache: Cache, tokens: Sequence[int], source: EncoderInput | None = None) -> None:
        """Take over a cache that has kept a prefix of `tokens`, in place of those that it reaches."""
        for entry, length in self._matches(tokens[: cache.length], source).items():
            if cache.reach(length) == len(entry.tokens):
                self._drop(entry)
        self._entries.append(Entry.of(cache, tokens, source))
        if len(self._entries) > _MAX_ENTRIES:
            self._drop(self._entries[0])

    def trim(self, memory: Memory, most: int, usual: int) -> None:
        """Down to `usual` bytes, though the newest entry stays while it fits in `most`."""
        while self._entries and self.held(memory) > (most if len(self._entries) == 1 else min(most, usual)):
            self._drop(self._entries[0])

    def clear(self) -> None:
        self.trim(Memory(), -1, -1)

    def _matches(
        self, tokens: Sequence[int], source: EncoderInput | None, live: Iterable[Entry] = ()
    ) -> dict[Entry, int]:
        """How many of `tokens` each entry starts with, the most recently used first."""
        wanted, entries = np.array(tokens, np.int64), (*live, *reversed(self._entries))
        return {entry: shared_length(entry.tokens, wanted) for entry in entries if entry.source == source}

    def _drop(self, entry: Entry) -> None:
        self._entries.remove(entry)
        entry.cache.close()
