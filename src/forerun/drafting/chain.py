"""The paper's drafting: one chain of a fixed length, with no planner.

With a `sampler`, it is step 1 of Algorithm 1. Every draw stays, or the output would be biased.
"""

from collections.abc import Set

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import DraftTree, Proposal
from forerun.drafting.draft_model import DraftRound, Passes
from forerun.drafting.function import Function
from forerun.drafting.source import DraftSource, Odds, claims, likeliest


def source_chain(
    name: str, source: DraftSource, chain: DraftTree, length: int, ends: Set[int], sampler: Sampler | None
) -> None:
    for node in range(length):
        if sampler and isinstance(source, Function) and (q := source.distribution(node)) is not None:
            _add_drawn(name, chain, node, q, sampler)
        else:
            _add_best(name, chain, node, source.odds(node))
        if not chain.children[node] or chain.tokens[-1] in ends:
            break


def model_chain(
    name: str, model: DraftRound, chain: DraftTree, length: int, ends: Set[int], sampler: Sampler | None
) -> Passes:
    for node in range(length):
        yield from model.expand([node])
        if sampler is None:
            _add_best(name, chain, node, model.odds(node))
        elif (q := model.distribution(node)) is not None:
            _add_drawn(name, chain, node, q, sampler)
        if not chain.children[node] or chain.tokens[-1] in ends:
            break


def _add_drawn(name: str, chain: DraftTree, node: int, q: NDArray[np.float64], sampler: Sampler) -> None:
    child = chain.add(node, sampler.draw(q))
    chain.drawn_from[child], chain.proposals[child] = q, Proposal(name)


def _add_best(name: str, chain: DraftTree, node: int, odds: Odds) -> None:
    if odds:
        token = likeliest(odds)
        chain.proposals[chain.add(node, token)] = Proposal(name, claims(odds)[token])
