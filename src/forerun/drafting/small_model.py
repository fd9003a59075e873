"""Guesses from a small model, in the target's tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import EncoderInput, KVCache, Logits, Rows, chain_parents
from forerun.decoding.prefix import Prefix, PrefixCache
from forerun.decoding.privacy import Privacy
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.bridge import NO_TOKEN, Bridge, SameTokens
from forerun.drafting.source import Odds

# Of a longer prompt it reads the start and the end, and leaves the middle to lookup.
_READ_LIMIT = 1024
_GLANCE = 64  # the same, while reading more would not pay. It is right about 64% of the time, against 74%.
_CANDIDATES = 8


class SmallModel:
    """It runs nothing until it is asked, and then catches up on all that it has missed."""

    hit_rates = (0.66, 0.12, 0.05)  # how often its first, second and third choice is usually right

    def __init__(
        self,
        prefixes: PrefixCache,
        sampler: Sampler,
        bridge: Bridge | None = None,
        source: EncoderInput | None = None,
        privacy: Privacy | None = None,
    ) -> None:
        """`source` is the input of the target's encoder, and `privacy` that of the target's sequence."""
        self._prefixes = prefixes
        # Its own tokens have no prompt at the same place, and other ids if they are bridged.
        self._privacy = privacy and Privacy(privacy.salt, frozenset() if bridge else privacy.turn_ends)
        self._engine = prefixes.engine
        self._sampler = sampler
        self._bridge = bridge or SameTokens(sampler.vocab_size, self._engine.vocab_size)
        self._given = source
        self._source: EncoderInput | None = None
        self._cache: KVCache | None = None
        self._tokens: Sequence[int] = ()
        self._text: list[int] = []  # the tokens as this model spells them
        self._view: list[int] = []  # those of them that it reads
        self._glancing = False
        self._tree = DraftTree(0)
        # This round's rows for each node that has run. The root's are all that was unread.
        self._rows: dict[int, range] = {}
        self._lengths: dict[int, int] = {}  # of the view, down to each node that has been asked about

    @property
    def unread(self) -> int:
        """The rows that its next pass has to run first, its encoder's too."""
        return self._lacking(self._view) if self._cache is None else len(self._view) - self._cache.length

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        new = tokens[len(self._tokens) :]
        self._keep(new[:-1])
        more = self._read(new) if self._text else self._opening(tokens)
        self._text += more
        if self._view and len(self._view) + len(more) <= self._engine.context_length:
            self._view += more
        else:
            self._look(glancing=False)
        self._tokens, self._tree, self._lengths = tuple(tokens), tree, {ROOT: len(self._view)}

    def ration(self, rows: float) -> None:
        """Before a round's first guess: only glance at the text, unless reading it takes so few more rows."""
        if self._glancing and self._lacking(self._abridged(_READ_LIMIT)) <= min(self.unread, _GLANCE) + rows:
            self._look(glancing=False)
        elif self._source is None and self.unread > _GLANCE + (0 if self._glancing else rows):
            self._look(glancing=True)

    def runnable(self, nodes: Sequence[int]) -> list[int]:
        """Those of `nodes`, parents first, that one pass can take. Some engines only extend one chain."""
        if self._engine.traits.draft_shapes == "trees":
            return list(nodes)
        chain = [next(reversed(self._rows), self._tree.parents[ROOT])]
        for node in nodes:
            if self._tree.parents[node] == chain[-1]:
                chain.append(node)
        return chain[1:]

    def guess(self, nodes: Sequence[int]) -> list[Odds]:
        fitting = [node for node in nodes if self._fits(node)]
        found = {}
        if fitting:
            logits, rows = self._run(fitting)
            found = {node: self._odds(logits, row, node) for row, node in zip(rows, fitting, strict=True)}
        return [found.get(node, {}) for node in nodes]

    def distribution(self, node: int) -> NDArray[np.float64] | None:
        """The paper's q after `node`, over the target's vocabulary. None if there is no sound one."""
        if not self._fits(node):
            return None
        logits, [i] = self._run([node])
        row, back = logits.row(i).astype(np.float64), self._bridge.back
        if not np.isfinite(row.max()):
            return None
        # Several tokens may suggest the same one. Slot 0 takes those that suggest none.
        mass = np.bincount(back - NO_TOKEN, np.exp(row - row.max()), self._sampler.vocab_size + 1)[1:]
        pooled = np.log(np.maximum(mass, np.finfo(np.float64).tiny)) + row.max()
        return self._sampler.distribution(pooled.astype(np.float32), [*self._tokens, *self._tree.paths[node]])

    def close(self) -> None:
        if self._cache is not None:
            self._keep(())
            self._prefixes.give(self._cache, self._prefix(self._view))
        self._cache = None

    def _keep(self, tokens: Sequence[int]) -> None:
        if self._cache is not None and self._rows:
            self._cache.keep([row for node in self._tree.walk(tokens) for row in self._rows.get(node, ())])
        self._rows = {}

    def _read(self, tokens: Sequence[int]) -> list[int]:
        return [own for token in tokens for own in self._bridge.token(token)]

    def _opening(self, tokens: Sequence[int]) -> list[int]:
        split, traits = self._sampler.prompt_length, self._engine.traits
        source, prompt = self._bridge.opening(self._given, tokens[:split])
        if source is not None:
            kept = _abridged(source.tokens, min(_READ_LIMIT, traits.encoder_length))
            source = replace(source, tokens=tuple(kept))
        self._source = source if traits.encoder else None
        return prompt + self._read(tokens[split:])

    def _look(self, *, glancing: bool) -> None:
        self.close()
        self._view, self._glancing = self._abridged(_GLANCE if glancing else _READ_LIMIT), glancing
        self._lengths = {ROOT: len(self._view)}

    def _abridged(self, limit: int) -> list[int]:
        return _abridged(self._text, max(1, min(limit, self._engine.context_length * 3 // 4)))

    def _lacking(self, view: Sequence[int]) -> int:
        """The rows that no earlier request has left in a cache."""
        cached = self._prefixes.shared(self._prefix(view))
        if cached or self._source is None:
            return len(view) - cached
        return len(view) + (len(self._source.tokens) or self._engine.traits.encoder_length)

    def _prefix(self, view: Sequence[int]) -> Prefix:
        return Prefix.of(view, self._source, self._privacy)

    def _fits(self, node: int) -> bool:
        if node != ROOT:
            own = self._bridge.token(self._tree.tokens[node])
            self._lengths[node] = self._lengths[self._tree.parents[node]] + len(own)
        return self._lengths[node] <= self._engine.context_length

    def _open(self) -> KVCache:
        return self._prefixes.take(self._prefix(self._view))

    def _run(self, nodes: Sequence[int]) -> tuple[Logits, list[int]]:
        """Also gives each node's row among the logits."""
        if self._cache is None:
            self._cache = self._open()
        cache, tree, most = self._cache, self._tree, self._engine.traits.prefill_chunk
        while not self._rows and self.unread > most:
            self._engine.run([Rows(cache, self._view[cache.length :][:most], chain_parents(most), 0)])
            cache.keep(range(most))
        start = next(reversed(self._rows.values()), range(0)).stop
        tokens: list[int] = []
        parents: list[int] = []
        for node in nodes:
            own = self._view[cache.length :] if node == ROOT else self._bridge.token(tree.tokens[node])
            rows = self._rows[node] = range(start + len(tokens), start + len(tokens) + len(own))
            parents += [rows[0] - 1 if node == ROOT else self._rows[tree.parents[node]][-1], *rows[:-1]]
            tokens += own
        lasts = [self._rows[node][-1] - self._rows[nodes[0]][-1] for node in nodes]
        # A chain may drop only rows that had logits, and those of any node but the root may be dropped.
        lead = 0 if nodes[0] == ROOT else len(self._rows[nodes[0]]) - 1
        [logits] = self._engine.run([Rows(cache, tokens, parents, lead + lasts[-1] + 1)])
        return logits, [lead + last for last in lasts]

    def _odds(self, logits: Logits, row: int, node: int) -> Odds:
        top = logits.top(row, _CANDIDATES)
        pooled: dict[int, float] = {}
        for token, logit in zip(self._bridge.back[top.ids].tolist(), top.logits.tolist(), strict=True):
            if token != NO_TOKEN:
                pooled[token] = np.logaddexp(pooled[token], logit) if token in pooled else logit
        if not math.isfinite(top.log_total) or not pooled:
            return {}
        ids, history = np.array(list(pooled), np.int32), [*self._tokens, *self._tree.paths[node]]
        scores = (
            self._sampler.imitate(ids, np.array(list(pooled.values()), np.float32), history) - top.log_total
        )
        rest = max(1e-4, 1 - float(np.exp(top.logits - top.log_total).sum()))
        if not math.isfinite(scores.max()):
            return {}
        odds = self._fitted(scores, rest)
        return {token: value for token, value in zip(pooled, odds.tolist(), strict=True) if value > -math.inf}

    def _fitted(self, scores: NDArray[np.float64], rest: float) -> NDArray[np.float64]:
        """The log-odds of its best few tokens, from their scores and the probability of all others."""
        # The hotter the sampling, the more often noise lifts a token from the rest.
        heat = self._sampler.settings.temperature
        return 1.1 * scores - 1.15 * math.log(rest) + 0.6 - 1.7 * heat * max(1.0, heat)


def _abridged(tokens: Sequence[int], limit: int) -> list[int]:
    # The gap grows in steps, so that most turns of a long chat find their prefix cached.
    step = max(1, limit // 4)
    gap = math.ceil(max(0, len(tokens) - limit) / step) * step
    return [*tokens[: limit // 4], *tokens[limit // 4 + gap :]]
