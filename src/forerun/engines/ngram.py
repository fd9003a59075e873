"""The paper's cheapest drafters (section 3.6) as an `Engine`: unigram and bigram counts of a text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import (
    NO_ARRAYS,
    EncoderInput,
    KVCache,
    Output,
    Rows,
    Top,
    Traits,
    require_only_logits,
)

_ANY_LENGTH = 2**30
_BATCH_TOKENS = 2**21


@dataclass
class _KVCache:
    """A row's logits follow from its own token, so there are no keys or values to store."""

    length: int = 0
    unencoded = 0

    def keep(self, path: Sequence[int], /) -> None:
        self.length += len(path)

    def reach(self, length: int, /) -> int:
        return length

    def fork(self, length: int, /) -> Self:
        return type(self)(length)

    def close(self) -> None:
        pass


class NgramEngine:
    """Bigram counts lean on the unigram's by as many as the kinds of token seen to follow (Witten-Bell)."""

    traits = Traits(prefill_chunk=_ANY_LENGTH)
    context_length = _ANY_LENGTH
    pass_bytes = pass_weights = 0

    def __init__(self, parts: Iterable[NDArray[np.int64]], vocab_size: int, *, bigrams: bool) -> None:
        """Of one text that comes in parts. Memory grows with its distinct bigrams, and not its length."""
        self.vocab_size = vocab_size
        seen, last = np.zeros(vocab_size, np.int64), np.zeros(0, np.int64)
        pairs, self._counts = np.zeros(0, np.int64), np.zeros(0, np.uint32)
        for tokens in _batches(parts):
            seen += np.bincount(tokens, minlength=vocab_size)
            if bigrams:
                tokens, last = np.concatenate([last, tokens]), tokens[-1:]
                pairs, self._counts = _tally(pairs, self._counts, tokens[:-1] * vocab_size + tokens[1:])
        self.token_count = int(seen.sum())
        self._unigram = seen / max(self.token_count, 1)
        self._commonest = np.argsort(-self._unigram, kind="stable")
        self._starts = np.searchsorted(pairs, np.arange(vocab_size + 1) * vocab_size)
        self._followers = np.remainder(pairs, vocab_size, out=pairs)

    def kv_cache_bytes(self, slots: int, rows: int) -> int:
        return 0

    def open(self, encoder_input: EncoderInput | None = None) -> KVCache:
        return _KVCache()

    def run(self, batch: Sequence[Rows]) -> Sequence[Output]:
        require_only_logits(batch, "an n-gram table")
        return [_Logits(self, rows.tokens[len(rows.tokens) - rows.wanted :]) for rows in batch]

    def contenders(self, token: int, k: int) -> NDArray[np.int64]:
        """In order, some ids among which are the `k` likeliest after `token`."""
        return np.union1d(self._followers[self._starts[token] : self._starts[token + 1]], self._commonest[:k])

    def logits(self, token: int, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """The log-probabilities of `ids` after `token`. They must be in order, and hold all its followers."""
        seen = slice(self._starts[token], self._starts[token + 1])
        counts = self._counts[seen]
        kinds = max(1, len(counts))
        mass = kinds * self._unigram[ids]
        mass[np.searchsorted(ids, self._followers[seen])] += counts
        with np.errstate(divide="ignore"):
            logits: NDArray[np.float32] = np.log(mass / (kinds + counts.sum())).astype(np.float32)
        return logits


@dataclass(frozen=True)
class _Logits:
    table: NgramEngine
    tokens: Sequence[int]
    hidden = None
    named = NO_ARRAYS

    def row(self, i: int) -> NDArray[np.float32]:
        return self.table.logits(self.tokens[i], np.arange(self.table.vocab_size))

    def top(self, i: int, k: int) -> Top:
        ids = self.table.contenders(self.tokens[i], k)
        logits = self.table.logits(self.tokens[i], ids)
        best = np.argsort(-logits, kind="stable")[:k]
        return Top(ids[best].astype(np.int32), logits[best], 0.0)


def _batches(parts: Iterable[NDArray[np.int64]]) -> Iterator[NDArray[np.int64]]:
    """Joins the parts, since each tally copies the whole table."""
    batch, size = [], 0
    for tokens in parts:
        batch.append(tokens)
        if (size := size + len(tokens)) >= _BATCH_TOKENS:
            yield np.concatenate(batch)
            batch, size = [], 0
    if size:
        yield np.concatenate(batch)


def _tally(
    keys: NDArray[np.int64], counts: NDArray[np.uint32], more: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """The sorted, distinct `keys` and their `counts`, with `more` counted in."""
    more, added = np.unique(more, return_counts=True)
    places = np.searchsorted(keys, more)
    new = places == np.searchsorted(keys, more, "right")
    counts[places[~new]] += added[~new].astype(np.uint32)
    return np.insert(keys, places[new], more[new]), np.insert(counts, places[new], added[new])
