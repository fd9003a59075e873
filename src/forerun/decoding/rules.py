"""The two rules that turn one pass of the target over a tree of guesses into tokens.

A rule yields accepted guesses and then one token of the target's own. It is lazy: no position
is sampled until the one before it has passed the stop checks.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import Logits
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import ROOT, Tree

Rule = Callable[[Sequence[int], Tree, Logits, Sampler], Iterator[int]]


def coupled(prefix: Sequence[int], tree: Tree, logits: Logits, sampler: Sampler) -> Iterator[int]:
    """Choose as plain decoding would, and go on for as long as a guess held that choice."""
    node: int | None = ROOT
    while node is not None:
        token = sampler.choose(logits.row(node), [*prefix, *tree.paths[node]])
        yield token
        node = tree.children[node].get(token)


def rejection(prefix: Sequence[int], chain: Tree, logits: Logits, sampler: Sampler) -> Iterator[int]:
    """Algorithm 1 of Leviathan, Kalman and Matias (2023). `p` is the target, `q` the drafter."""
    for node, path in enumerate(chain.paths):
        p = sampler.distribution(logits.row(node), [*prefix, *path])
        if node + 1 == len(chain):
            yield sampler.draw(p)
            return
        x = chain.tokens[node + 1]
        q = chain.drawn_from.get(node + 1)
        if q is None:
            q = np.eye(1, len(p), x)[0]
        # Strict, so that a uniform of exactly 0 cannot accept a token of probability 0.
        if not sampler.rng.random() * q[x] < p[x]:
            yield sampler.draw(residual(p, q))
            return
        yield x


def residual(p: NDArray[np.float64], q: NDArray[np.float64]) -> NDArray[np.float64]:
    """max(0, p - q), not normalized. It is empty only where p is q but for rounding."""
    excess = np.maximum(p - q, 0)
    return excess if excess.any() else p
