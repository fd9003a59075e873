"""The rules that turn one pass of the target over a draft tree into tokens.

A rule yields the accepted draft tokens and then one token of the target's own. It is lazy: no position
is sampled until the one before it has passed the stop checks. And each position that it samples gives a
token, so the user's logits processors see what plain decoding would show them.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.engine import Logits
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import ROOT, DraftTree

Rule = Callable[[Sequence[int], DraftTree, Logits, Sampler], Iterator[int]]


def coupled(prefix: Sequence[int], tree: DraftTree, logits: Logits, sampler: Sampler) -> Iterator[int]:
    """Choose as plain decoding would, and go on for as long as a draft token held that choice."""
    node: int | None = ROOT
    while node is not None:
        token = sampler.choose(logits.row(node), [*prefix, *tree.paths[node]])
        yield token
        node = tree.children[node].get(token)


def rejection(
    prefix: Sequence[int], chain: DraftTree, logits: Logits, sampler: Sampler, lenience: float = 1.0
) -> Iterator[int]:
    """Algorithm 1 of Leviathan, Kalman and Matias (2023). `p` is the target, `q` the drafter.

    A lenience below 1 (appendix A.5) accepts more, and gives no token a chance above p / lenience.
    """
    for node, path in enumerate(chain.paths):
        p = sampler.probabilities(sampler.walk(logits.row(node), [*prefix, *path]))
        if node + 1 == len(chain):
            yield sampler.draw(p)
            return
        x = chain.tokens[node + 1]
        q = chain.drawn_from.get(node + 1)
        if q is None:
            q = np.eye(1, len(p), x)[0]
        # Strict, so that a uniform of exactly 0 cannot accept a token of probability 0.
        if not sampler.rng.random() * lenience * q[x] < p[x]:
            yield sampler.draw(residual(p, lenience * q))
            return
        yield x


def lenient_greedy(
    prefix: Sequence[int], chain: DraftTree, logits: Logits, sampler: Sampler, lenience: float
) -> Iterator[int]:
    """Appendix A.5 at temperature 0: a draft token stands if p(x) >= lenience * max p, before the argmax."""
    for node, x in enumerate([*chain.tokens[1:], None]):
        scores = sampler.walk(logits.row(node), [*prefix, *chain.paths[node]])
        if x is None or scores[x] < scores.max() + numerics.log(lenience):
            yield int(scores.argmax())
            return
        yield x


def residual(p: NDArray[np.float64], q: NDArray[np.float64]) -> NDArray[np.float64]:
    """max(0, p - q), not normalized. It is empty only where p is q but for rounding."""
    excess = np.maximum(p - q, 0)
    return excess if excess.any() else p
