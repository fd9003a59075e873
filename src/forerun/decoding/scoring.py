"""Scoring known continuations: one as a chain whose draft tokens are all accepted, or several as a tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from forerun.decoding.engine import Logits
from forerun.decoding.sampling import Sampler, require_sound
from forerun.decoding.tree import DraftTree

_T = TypeVar("_T")


@dataclass(frozen=True)
class Script:
    """Both the drafts and the rule of a request that must produce `tokens`, prompt included."""

    tokens: Sequence[int]

    def draft(self, tokens: Sequence[int], depth: int) -> DraftTree:
        return DraftTree(tokens[-1], self.tokens[len(tokens) : len(tokens) + depth])

    def follow(
        self, prefix: Sequence[int], chain: DraftTree, logits: Logits, sampler: Sampler
    ) -> Iterator[int]:
        for node, token in enumerate(self.tokens[len(prefix) : len(prefix) + len(chain)]):
            require_sound(logits.row(node))
            yield token


class ScoreTree:
    """Continuations that one pass scores. They share a common start's rows, and no last token has one."""

    def __init__(self, continuations: Sequence[tuple[int, ...]]) -> None:
        self._continuations = continuations
        self._tree = self.below(0)
        # Each token to score, after the node whose logits score it.
        self.edges = sorted({edge for tokens in continuations for edge in self._edges_of(tokens)})

    @property
    def rows(self) -> int:
        return len(self._tree)

    def below(self, root: int) -> DraftTree:
        tree = DraftTree(root)
        for tokens in self._continuations:
            tree.grow(tokens[:-1])
        return tree

    def by_continuation(self, values: Sequence[_T]) -> dict[tuple[int, ...], list[_T]]:
        """Given a value for each edge."""
        of_edge = dict(zip(self.edges, values, strict=True))
        return {tokens: [of_edge[edge] for edge in self._edges_of(tokens)] for tokens in self._continuations}

    def _edges_of(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        return zip(self._tree.walk(tokens[:-1]), tokens, strict=True)
