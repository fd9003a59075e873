"""Guesses for beam search: the drafter's own, wider beam, run for as many steps as pay."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from forerun.decoding.tree import DraftTree
from forerun.drafting.costs import RETRY_SHARE, TimedEngine
from forerun.drafting.planner import DraftModel
from forerun.drafting.source import Odds, Source

_MAX_STEPS = 4


class GuessedBeams:
    """With `steps`, it always guesses so many. Otherwise it goes by how often steps stand."""

    def __init__(
        self, target: TimedEngine, lookup: Source, model: DraftModel | None, width: int, steps: int | None
    ) -> None:
        self._target = target
        self._source = lookup if model is None else model.source
        self._model = model
        self._width = width + (width + 1) // 2
        self._steps = steps
        self._tree = DraftTree(0)
        self._odds: dict[int, Odds] = {}
        self._last: tuple[int, int] | None = None  # the depth of the last round's beams, and its steps
        self._stood, self._tried = 0.5, 1.0
        self._idle = 0.0

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        self._source.begin(tokens, tree)
        self._tree, self._odds, self._last = tree, {}, None

    def propose(self, beams: Mapping[int, float], depth: int) -> list[int]:
        now = len(self._tree.paths[next(iter(beams))])
        if self._last is not None and (tried := self._last[1]):
            stood = now - self._last[0] - 1
            self._stood = 0.9 * self._stood + min(stood, tried)
            self._tried = 0.9 * self._tried + min(stood + 1, tried)
        steps = min(depth, self._paying_steps(len(beams)) if self._steps is None else self._steps)
        self._last = now, steps
        guesses: list[int] = []
        for _ in range(steps):
            beams = self._step(beams)
            guesses += beams
        return guesses

    def close(self) -> None:
        self._source.close()

    def _step(self, beams: Mapping[int, float]) -> dict[int, float]:
        unasked = self._tree.ancestors(beams, self._odds) + [node for node in beams if node not in self._odds]
        self._odds.update(zip(unasked, self._source.guess(unasked), strict=True))
        candidates = []
        for node, score in beams.items():
            total = math.log1p(sum(map(math.exp, self._odds[node].values())))
            candidates += [(score + odds - total, node, token) for token, odds in self._odds[node].items()]
        best = sorted(candidates, reverse=True)[: self._width]
        return {self._tree.add(node, token): score for score, node, token in best}

    def _paying_steps(self, rows: int) -> int:
        seconds = self._target.costs.seconds()
        steps = np.arange(min(_MAX_STEPS, (len(seconds) - rows) // self._width) + 1)
        level = 0.0 if self._model is None else self._model.seconds(self._target)[self._width - 1]
        costs = seconds[rows - 1 + steps * self._width] + steps * level
        best = int((np.cumsum((self._stood / self._tried) ** steps) / costs).argmax())
        # A retry has to catch up on every step that it has missed, so only a free source gets one.
        self._idle = 0.0 if best else self._idle + costs[0]
        if self._model is None and len(costs) > 1 and costs[1] - costs[0] < RETRY_SHARE * self._idle:
            self._idle, best = 0.0, 1
        return best
