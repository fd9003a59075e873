"""What the loop and the drafters ask of an engine: tokens in, logits out, and the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

KEPT = -1
"""The parent of a row that directly follows a cache's kept tokens."""


class Cache(Protocol):
    """The keys and values of one sequence: kept tokens, then the rows run since the last `keep`."""

    @property
    def length(self) -> int:
        """The number of kept tokens."""

    def keep(self, path: Sequence[int], /) -> None:
        """Append one path of the rows run since the last `keep`, and drop the other rows."""

    def fork(self, length: int, /) -> Self:
        """A cache of the first `length` kept tokens, or of fewer where the model forces that."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Rows:
    """One cache's share of a pass.

    `parents` count the cache's rows since its last `keep`, those of earlier passes first.
    Only the last `wanted` rows get logits.
    """

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]
    wanted: int


def chain_parents(count: int) -> list[int]:
    """The parents of `count` rows that follow the kept tokens one after another."""
    return list(range(KEPT, count - 1))


class Top(NamedTuple):
    """A row's largest logits, best first, and the log of the sum of exp over the whole row."""

    ids: NDArray[np.int32]
    logits: NDArray[np.float32]
    log_total: float


class Logits(Protocol):
    """The wanted rows' logits. They may live on a device, and move only when read."""

    def row(self, i: int) -> NDArray[np.float32]: ...

    def top(self, i: int, k: int) -> Top: ...


class Engine(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def pass_bytes(self) -> int:
        """The weights that one pass reads."""

    def open(self) -> Cache: ...

    def run(self, batch: Sequence[Rows]) -> Sequence[Logits]:
        """One pass over the rows of several caches. No row's logits depend on its company."""
