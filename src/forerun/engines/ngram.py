"""The paper's cheapest drafters (section 3.6) as an `Engine`: unigram and bigram counts of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import EncoderInput, KVCache, Output, Rows, Top, Traits

_ANY_LENGTH = 2**30


@dataclass
class _Cache:
    """A row's logits follow from its own token, so there is nothing to remember."""

    length: int = 0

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

    def __init__(self, tokens: NDArray[np.int64], vocab_size: int, *, bigrams: bool) -> None:
        self.vocab_size = vocab_size
        self._unigram = np.bincount(tokens, minlength=vocab_size) / len(tokens)
        self._commonest = np.argsort(-self._unigram, kind="stable")
        pairs = tokens[:-1] * vocab_size + tokens[1:] if bigrams else tokens[:0]
        pairs, self._counts = np.unique(pairs, return_counts=True)
        self._followers = pairs % vocab_size
        self._starts = np.searchsorted(pairs, np.arange(vocab_size + 1) * vocab_size)

    def cache_bytes(self, slots: int, rows: int) -> int:
        return 0

    def open(self, encoder_input: EncoderInput | None = None) -> KVCache:
        return _Cache()

    def run(self, batch: Sequence[Rows]) -> Sequence[Output]:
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

    def row(self, i: int) -> NDArray[np.float32]:
        return self.table.logits(self.tokens[i], np.arange(self.table.vocab_size))

    def top(self, i: int, k: int) -> Top:
        ids = self.table.contenders(self.tokens[i], k)
        logits = self.table.logits(self.tokens[i], ids)
        best = np.argsort(-logits, kind="stable")[:k]
        return Top(ids[best].astype(np.int32), logits[best], 0.0)
