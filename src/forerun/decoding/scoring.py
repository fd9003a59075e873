"""Scoring a known continuation is decoding whose draft tokens are all accepted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forerun.decoding.engine import Logits
from forerun.decoding.sampling import Sampler, require_sound
from forerun.decoding.tree import DraftTree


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
