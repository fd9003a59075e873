"""Guesses from a small model that shares the target's tokens."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import KEPT, Cache, Logits, Rows, chain_parents
from forerun.decoding.loop import PROMPT_ROWS
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import ROOT, Tree
from forerun.drafting.source import Odds

# Of a longer prompt it reads the start and the end, and leaves the middle to lookup.
_READ_LIMIT = 1024
_CANDIDATES = 8


class SmallModel:
    """It runs nothing until it is asked, and then catches up on all that it has missed."""

    def __init__(self, prefixes: PrefixCache, sampler: Sampler) -> None:
        self._prefixes = prefixes
        self._engine = prefixes.engine
        self._sampler = sampler
        self._cache: Cache | None = None
        self._tokens: Sequence[int] = ()
        self._view: list[int] = []  # the tokens as this model reads them
        self._tree = Tree(0)
        self._rows: dict[int, int] = {}  # for each node that has run this round

    @property
    def unread(self) -> int:
        return len(self._view) - (0 if self._cache is None else self._cache.length)

    def begin(self, tokens: Sequence[int], tree: Tree) -> None:
        new = tokens[len(self._tokens) :]
        if self._cache is not None and self._rows:
            walked = [self._rows[node] for node in self._tree.walk(new[:-1])[1:] if node in self._rows]
            self._cache.keep([*range(self._rows[ROOT] + 1), *walked])
        if self._view and len(self._view) + len(new) <= self._engine.context_length:
            self._view += self._readable(new)
        else:
            self.close()
            self._view = self._readable(self._abridged(tokens))
        self._tokens, self._tree, self._rows = tuple(tokens), tree, {}

    def guess(self, nodes: Sequence[int]) -> list[Odds]:
        fitting = [node for node in nodes if self._fits(node)]
        found = {}
        if fitting:
            logits = self._run(fitting)
            found = {node: self._odds(logits, i, node) for i, node in enumerate(fitting)}
        return [found.get(node, {}) for node in nodes]

    def distribution(self, node: int) -> NDArray[np.float64] | None:
        """The paper's q after `node`, over the target's vocabulary. None if there is no sound one."""
        if not self._fits(node):
            return None
        row = self._run([node]).row(0)[: self._sampler.vocab_size]
        if not np.isfinite(row).all():
            return None
        row = np.pad(row, (0, self._sampler.vocab_size - len(row)), constant_values=-np.inf)
        return self._sampler.distribution(row, [*self._tokens, *self._tree.paths[node]])

    def close(self) -> None:
        if self._cache is not None:
            self._cache.keep([])
            self._prefixes.give(self._cache, self._view)
        self._cache = None

    def _abridged(self, tokens: Sequence[int]) -> Sequence[int]:
        limit = max(1, min(_READ_LIMIT, self._engine.context_length * 3 // 4))
        # The gap grows in steps, so that most turns of a long chat find their prefix cached.
        step = max(1, limit // 4)
        gap = math.ceil(max(0, len(tokens) - limit) / step) * step
        return [*tokens[: limit // 4], *tokens[limit // 4 + gap :]]

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """The target's table may be padded further than ours."""
        return [token if token < self._engine.vocab_size else 0 for token in tokens]

    def _fits(self, node: int) -> bool:
        return len(self._view) + len(self._tree.paths[node]) <= self._engine.context_length

    def _run(self, nodes: Sequence[int]) -> Logits:
        if self._cache is None:
            self._cache = self._prefixes.take(self._view)
        cache, tree = self._cache, self._tree
        while not self._rows and self.unread > PROMPT_ROWS:
            chunk = self._view[cache.length : cache.length + PROMPT_ROWS]
            self._engine.run([Rows(cache, chunk, chain_parents(len(chunk)), 0)])
            cache.keep(range(len(chunk)))
        # The round's first pass leads up to the root with what is still unread.
        tokens = [] if self._rows else self._view[cache.length : -1]
        parents = chain_parents(len(tokens))
        for node in nodes:
            parents.append(KEPT + len(tokens) if node == ROOT else self._rows[tree.parents[node]])
            self._rows[node] = self.unread - 1 + len(self._rows)
            tokens.append(tree.tokens[node])
        return self._engine.run([Rows(cache, self._readable(tokens), parents, len(nodes))])[0]

    def _odds(self, logits: Logits, row: int, node: int) -> Odds:
        top = logits.top(row, _CANDIDATES)
        usable = top.ids < self._sampler.vocab_size
        if not math.isfinite(top.log_total) or not usable.any():
            return {}
        ids, history = top.ids[usable], [*self._tokens, *self._tree.paths[node]]
        scores = self._sampler.imitate(ids, top.logits[usable], history) - top.log_total
        rest = max(1e-4, 1 - float(np.exp(top.logits - top.log_total).sum()))
        # The hotter the sampling, the more often noise lifts a token from the rest.
        heat = self._sampler.settings.temperature
        odds = 1.1 * scores - 1.15 * math.log(rest) + 0.6 - 1.7 * heat * max(1.0, heat)
        return {
            token: value
            for token, value in zip(ids.tolist(), odds.tolist(), strict=True)
            if value > -math.inf
        }
