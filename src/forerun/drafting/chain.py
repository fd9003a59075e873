"""The paper's drafting: one chain of a fixed length, with no planner."""

from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import DraftTree
from forerun.drafting.draft_model import DraftRound, Passes
from forerun.drafting.source import DraftSource, Odds


def source_chain(source: DraftSource, chain: DraftTree, length: int) -> None:
    for node in range(length):
        if not _add_best(chain, node, source.odds(node)):
            break


def model_chain(model: DraftRound, chain: DraftTree, length: int) -> Passes:
    for node in range(length):
        yield from model.expand([node])
        if not _add_best(chain, node, model.odds(node)):
            break


def sampled_chain(model: DraftRound, chain: DraftTree, length: int, sampler: Sampler) -> Passes:
    """Step 1 of Algorithm 1. Every draw stays: dropping an unlikely one would bias the output."""
    for node in range(length):
        yield from model.expand([node])
        if (q := model.distribution(node)) is None:
            break
        chain.drawn_from[chain.add(node, sampler.draw(q))] = q


def _add_best(chain: DraftTree, node: int, odds: Odds) -> bool:
    if odds:
        chain.add(node, max(odds, key=odds.__getitem__))
    return bool(odds)
