"""What a source of guesses offers, for one request."""

from collections.abc import Sequence
from typing import Protocol

from forerun.decoding.tree import DraftTree

Odds = dict[int, float]
"""Tokens that may come next, each with its log-odds against none of them being right."""


class Source(Protocol):
    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        """Start a round in which `tree` will grow. `tokens` extends those of the last round."""

    def guess(self, nodes: Sequence[int]) -> list[Odds]:
        """What may follow each node. A node is asked about once, and never before its parent."""

    def close(self) -> None: ...
