"""Scoring a known continuation is decoding whose guesses are all taken as right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forerun.decoding.engine import Logits
from forerun.decoding.memory import ROUND
from forerun.decoding.sampling import Sampler, require_sound
from forerun.decoding.tree import Crowd, DraftTree


@dataclass(frozen=True)
class Script:
    """Both the drafter and the rule of a request that must produce `tokens`, prompt included."""

    tokens: Sequence[int]

    def propose(self, tokens: Sequence[int], depth: int, crowd: Crowd) -> DraftTree:
        share = max(1, ROUND // crowd.requests - 1)
        return DraftTree(tokens[-1], self.tokens[len(tokens) : len(tokens) + min(depth, share)])

    def follow(
        self, prefix: Sequence[int], chain: DraftTree, logits: Logits, sampler: Sampler
    ) -> Iterator[int]:
        for node, token in enumerate(self.tokens[len(prefix) : len(prefix) + len(chain)]):
            require_sound(logits.row(node))
            yield token

    def close(self) -> None:
        pass
