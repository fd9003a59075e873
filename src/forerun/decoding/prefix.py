"""Reuse of caches, so that no request reads again what another has read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import Cache, EncoderInput, Engine
from forerun.decoding.memory import slots

_MAX_ENTRIES = 32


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
        length = min(len(tokens), len(self.tokens))
        return int(np.append(tokens[:length] != self.tokens[:length], True).argmax())


class PrefixCache:
    """Holds the caches of finished requests. Invariant kernels make a hit the same bits as a miss."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._entries: list[Entry] = []  # the oldest first

    @property
    def slots(self) -> int:
        return sum(slots(entry.cache.length, entry.source, self.engine.traits) for entry in self._entries)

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
        # Among equals the shortest, since some caches can be forked only at their end.
        best = max(entries, key=lambda entry: (entry.shared(wanted), -len(entry.tokens)))
        return best.cache.fork(best.shared(wanted))

    def give(self, cache: Cache, tokens: Sequence[int], source: EncoderInput | None = None) -> None:
        """Take over a cache that has kept a prefix of `tokens`, in place of those that it extends."""
        new = Entry.of(cache, tokens, source)
        for entry in list(self._entries):
            if entry.source == source and entry.shared(new.tokens) == len(entry.tokens):
                self._drop(entry)
        self._entries.append(new)
        if len(self._entries) > _MAX_ENTRIES:
            self._drop(self._entries[0])

    def trim(self, most: int, usual: int) -> None:
        """Down to `usual` slots, though the newest entry stays while it fits in `most`."""
        while self._entries and self.slots > (most if len(self._entries) == 1 else min(most, usual)):
            self._drop(self._entries[0])

    def clear(self) -> None:
        self.trim(-1, -1)

    def _drop(self, entry: Entry) -> None:
        self._entries.remove(entry)
        entry.cache.close()
