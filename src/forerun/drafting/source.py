"""A draft source runs no model, so asking it is all but free. Each serves one request."""

import math
from collections.abc import Sequence
from typing import Protocol

from forerun.decoding.tree import DraftTree

Odds = dict[int, float]
"""Tokens that may come next, each with its log-odds against none of them being right."""


def likeliest(odds: Odds) -> int:
    return max(odds, key=odds.__getitem__)


def claims(odds: Odds) -> dict[int, float]:
    """The chance that the odds give each token."""
    peak = max([0.0, *odds.values()])
    total = math.exp(-peak) + sum(math.exp(score - peak) for score in odds.values())
    return {token: math.exp(score - peak) / total for token, score in odds.items()}


class DraftSource(Protocol):
    def begin(self, tokens: Sequence[int], tree: DraftTree, /) -> None:
        """Start a round in which `tree` will grow. `tokens` extends those of the last round."""

    def odds(self, node: int, /) -> Odds:
        """What may follow a node. Each is asked about once, and never before its parent."""
