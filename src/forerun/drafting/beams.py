"""Draft tokens for beam search: the drafter's own, wider beam, run for as many steps as pay."""

import math
from collections.abc import Mapping

import numpy as np

from forerun.decoding.beam import BeamSearch
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import DraftTree
from forerun.drafting.costs import RETRY_SHARE, CostModel
from forerun.drafting.draft_model import DraftModel, DraftRound, Passes
from forerun.drafting.source import DraftSource, Odds

_MAX_STEPS = 4  # more would outgrow the rows that a search reserves


class BeamDraft:
    """With `steps`, it always drafts so many. Otherwise it goes by how often its steps are accepted."""

    def __init__(
        self, costs: CostModel, lookup: DraftSource, model: DraftModel | None, steps: int | None
    ) -> None:
        self._costs, self._lookup, self._model, self._steps = costs, lookup, model, steps
        self._tree = DraftTree(0)
        self._round: DraftRound | None = None  # it lasts for as long as the search keeps its tree
        self._odds: dict[int, Odds] = {}
        self._last_length = self._last_steps = 0
        self._accepted, self._tried = 0.5, 1.0
        self._idle_seconds = 0.0

    def grow(self, sequence: SequenceState, search: BeamSearch) -> Passes:
        if search.tree is not self._tree:
            self._tree, self._odds = search.tree, {}
            if self._model is None:
                self._lookup.begin(search.context, search.tree)
            else:
                self._round = self._model.begin(sequence, search.context, search.tree, math.inf)
        beams, width = search.scores, search.width + (search.width + 1) // 2
        self._learn(search.length)
        steps = self._paying_steps(len(beams), width) if self._steps is None else self._steps
        self._last_steps = min(steps, _MAX_STEPS, sequence.request.max_tokens - search.length - 1)
        for _ in range(self._last_steps):
            nodes = self._tree.ancestors(beams, self._odds) + [
                node for node in beams if node not in self._odds
            ]
            if self._round is not None:
                yield from self._round.expand(nodes)
            self._odds |= {node: (self._round or self._lookup).odds(node) for node in nodes}
            beams = self._next_beams(beams, width)

    def _learn(self, length: int) -> None:
        if self._last_steps:
            accepted = length - self._last_length - 1
            self._accepted = 0.9 * self._accepted + min(accepted, self._last_steps)
            self._tried = 0.9 * self._tried + min(accepted + 1, self._last_steps)
        self._last_length = length

    def _next_beams(self, beams: Mapping[int, float], width: int) -> dict[int, float]:
        candidates = []
        for node, score in beams.items():
            total = float(np.logaddexp.reduce([0.0, *self._odds[node].values()]))
            candidates += [(score + odds - total, node, token) for token, odds in self._odds[node].items()]
        return {
            self._tree.add(node, token): score for score, node, token in sorted(candidates)[: -width - 1 : -1]
        }

    def _paying_steps(self, rows: int, width: int) -> int:
        seconds = self._costs.target_pass()
        steps = np.arange(min(_MAX_STEPS, (len(seconds) - rows) // width) + 1)
        level = 0.0 if self._model is None else self._costs.draft_pass()[width - 1]
        costs = seconds[rows - 1 + steps * width] + steps * level
        best = int((np.cumsum((self._accepted / self._tried) ** steps) / costs).argmax())
        # A retry has to catch up on every step that it has missed, so only lookup gets one.
        self._idle_seconds = 0.0 if best else self._idle_seconds + costs[0]
        if self._model is None and len(costs) > 1 and costs[1] - costs[0] < RETRY_SHARE * self._idle_seconds:
            self._idle_seconds, best = 0.0, 1
        return best
