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

    def shared(self, tokens: NDArray[np.int64]) -> int:
        return shared_length(self.tokens, tokens)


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
        wanted = np.array(tokens, np.int64)
        return max((entry.shared(wanted) for entry in self._entries if entry.source == source), default=0)

    def take(
        self, tokens: Sequence[int], source: EncoderInput | None = None, live: Iterable[Entry] = ()
    ) -> Cache:
        """A cache of a prefix of `tokens`. It lacks at least the last, whose logits are needed.

        `live` are the caches of running requests, which serve as well.
        """
        wanted = np.array(tokens[:-1], np.int64)
        entries = [entry for entry in (*live, *reversed(self._entries)) if entry.source == source]
        if not entries:
            return self.engine.open(source)
        best = max(entries, key=lambda entry: entry.cache.reach(entry.shared(wanted)))
        cache = best.cache.fork(best.shared(wanted))
        if cache.length and best in self._entries:
            self._entries.sort(key=lambda entry: entry is best)
        return cache

    def give(self, cache: Cache, tokens: Sequence[int], source: EncoderInput | None = None) -> None:
        """Take over a cache that has kept a prefix of `tokens`, in place of those that it reaches."""
        new = Entry.of(cache, tokens, source)
        for entry in list(self._entries):
            if entry.source == source and cache.reach(entry.shared(new.tokens)) == len(entry.tokens):
                self._drop(entry)
        self._entries.append(new)
        if len(self._entries) > _MAX_ENTRIES:
            self._drop(self._entries[0])

    def trim(self, memory: Memory, most: int, usual: int) -> None:
        """Down to `usual` bytes, though the newest entry stays while it fits in `most`."""
        while self._entries and self.held(memory) > (most if len(self._entries) == 1 else min(most, usual)):
            self._drop(self._entries[0])

    def clear(self) -> None:
        self.trim(Memory(), -1, -1)

    def _drop(self, entry: Entry) -> None:
        self._entries.remove(entry)
        entry.cache.close()
