"""The paper's drafting: one source and one chain of a fixed length, with no planner."""

from collections.abc import Sequence

from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import ALONE, Crowd, DraftTree
from forerun.drafting.small_model import SmallModel
from forerun.drafting.source import Source


class Chain:
    """Takes the source's best guess each time. The chain is shorter only where there is none."""

    def __init__(self, source: Source, length: int) -> None:
        self._source = source
        self._length = length

    def propose(self, tokens: Sequence[int], depth: int, crowd: Crowd = ALONE) -> DraftTree:
        chain = DraftTree(tokens[-1])
        self._source.begin(tokens, chain)
        for node in range(min(self._length, depth)):
            [odds] = self._source.guess([node])
            if not odds:
                break
            chain.add(node, max(odds, key=odds.__getitem__))
        return chain

    def close(self) -> None:
        self._source.close()


class SampledChain:
    """Step 1 of Algorithm 1. Every draw stays: dropping an unlikely one would bias the output."""

    def __init__(self, model: SmallModel, length: int, sampler: Sampler) -> None:
        self._model = model
        self._length = length
        self._sampler = sampler

    def propose(self, tokens: Sequence[int], depth: int, crowd: Crowd = ALONE) -> DraftTree:
        chain = DraftTree(tokens[-1])
        self._model.begin(tokens, chain)
        for node in range(min(self._length, depth)):
            q = self._model.distribution(node)
            if q is None:
                break
            chain.drawn_from[chain.add(node, self._sampler.draw(q))] = q
        return chain

    def close(self) -> None:
        self._model.close()
