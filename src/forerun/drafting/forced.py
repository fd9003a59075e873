"""Guesses that are all but certain: what a grammar or the checkpoint's rules force."""

from collections.abc import Sequence

from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import DraftTree
from forerun.drafting.source import Odds

# A grammar forces text, which the target may still split into other tokens.
_ODDS = 6.0


class Forced:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._tokens: Sequence[int] = ()
        self._tree = DraftTree(0)

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        self._tokens, self._tree = tokens, tree

    def guess(self, nodes: Sequence[int]) -> list[Odds]:
        tokens = [self._sampler.forced([*self._tokens, *self._tree.paths[node]]) for node in nodes]
        return [{} if token is None else {token: _ODDS} for token in tokens]

    def close(self) -> None:
        pass
