"""Grows each round's tree for as long as that pays, and cuts it to the size that pays best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import EncoderInput
from forerun.decoding.tree import ALONE, ROOT, Crowd, DraftTree
from forerun.drafting.calibration import Calibration
from forerun.drafting.candidates import Candidates
from forerun.drafting.costs import RETRY_SHARE, TimedEngine
from forerun.drafting.small_model import SmallModel
from forerun.drafting.source import Source

_MAX_GUESSES = 47
_MAX_LEVEL = 6  # nodes in one pass of the drafter
_LONGEST_HORIZON = 128  # tokens, that an encoder's input promises
_FIRST_HORIZON = 16
_READING_GAIN = 0.1  # of the time that guesses save, what a drafter adds by reading more than a glance
_TOKENS_OF_SPEECH = 3.5  # in a second


@dataclass(frozen=True)
class DraftModel:
    source: SmallModel
    engine: TimedEngine

    def by_size(self, target: TimedEngine) -> NDArray[np.float64]:
        """What its passes should cost, from the target's."""
        return target.costs.seconds() * self.engine.pass_bytes / target.pass_bytes

    def seconds(self, target: TimedEngine) -> NDArray[np.float64]:
        return self.engine.costs.seconds() if self.engine.costs.known else self.by_size(target)

    def reading(self, target: TimedEngine) -> float:
        """The seconds for a row of a prompt. A table of n-grams has no size, but takes some time too."""
        return self.engine.reading or self.reading_by_size(target) or 1e-9

    def reading_by_size(self, target: TimedEngine) -> float:
        reading = target.reading or target.costs.row_seconds()
        return float(reading * self.engine.pass_bytes / target.pass_bytes)


class Planner:
    """Time is priced in tokens, at the rate that this request has been making them.

    Maximizing each round's expected tokens less its price maximizes tokens a second overall.
    """

    def __init__(
        self,
        target: TimedEngine,
        free: Sequence[Source],
        model: DraftModel | None,
        source: EncoderInput | None = None,
    ) -> None:
        self._target = target
        self._source = source
        self._first: int | None = None  # the place of the reply's first token
        self._free = free
        self._model = model
        self._calibration = Calibration()
        self._hit_rates = [] if model is None else list(model.source.hit_rates)
        self._last: tuple[int, Candidates] | None = None
        # Recent expected tokens, and their cost in plain passes.
        self._tokens, self._passes = 2.0, 1.0
        self._idle_seconds = 0.0

    def propose(self, tokens: Sequence[int], depth: int, crowd: Crowd = ALONE) -> DraftTree:
        if self._last is not None:
            length, last = self._last
            last.learn(tokens[length:])
        # Every request in the pass waits for this one's rows and drafting, so all their tokens are the price.
        costs = self._target.costs.seconds()
        plain = costs[crowd.requests - 1] / crowd.requests
        rate = max(1.0, self._tokens / self._passes) / plain
        seconds = _beside(costs, crowd.rows + crowd.reading)
        prices = rate * (plain + seconds - seconds[0])

        candidates = Candidates(tokens, min(depth, len(seconds) - 1), self._free, self._calibration)
        self._last = len(tokens), candidates
        drafting = 0.0
        if self._model is not None:
            self._model.source.begin(tokens, candidates.tree)
            left = min(depth, self._horizon(len(tokens)))
            saved = left * (plain - 1 / rate)
            self._model.source.ration(_READING_GAIN * saved / self._model.reading(self._target))
            drafting = self._consult(self._model, candidates, prices, rate, left)

        ranked = self._ranked(candidates)
        rows, value = _best_size([candidates.worths[node] for node in ranked], prices)
        self._tokens = 0.9 * self._tokens + value + prices[rows - 1]
        share = _beside(costs, crowd.rows)[rows - 1] / crowd.requests
        self._passes = 0.9 * self._passes + (share + drafting) / plain
        self._idle_seconds = 0.0 if drafting else self._idle_seconds + share
        return candidates.tree.pruned(ranked[:rows])

    def close(self) -> None:
        for source in self._free:
            source.close()
        if self._model is not None:
            self._model.source.close()

    def _horizon(self, length: int) -> int:
        """How many more tokens to count on. A reply that has gone on for long will go on for longer."""
        self._first = self._first or length
        if self._source is None:
            return _FIRST_HORIZON + 2 * (length - self._first)
        # A translation, a summary or a transcript is about as long as what it is made from.
        bound = len(self._source.tokens) + self._source.seconds * _TOKENS_OF_SPEECH
        return math.ceil(min(bound, _LONGEST_HORIZON))

    def _consult(
        self, model: DraftModel, candidates: Candidates, prices: NDArray[np.float64], rate: float, left: int
    ) -> float:
        """Run the small model a level at a time while that pays. Returns the seconds spent."""
        by_size, seconds = model.by_size(self._target), model.seconds(self._target)
        backlog = model.source.unread
        reading, likely = model.reading(self._target), model.reading_by_size(self._target)
        # Catching up is paid once, and serves all the rounds that are left.
        catching_up = backlog * reading * prices[0] / left
        # A retry also mends a cost that was measured at a bad moment, so that cost must not bar it.
        retry = (
            min(seconds[0], by_size[0]) + backlog * min(reading, likely) < RETRY_SHARE * self._idle_seconds
        )
        spent = 0.0
        while True:
            nodes, gain = self._next_level(model, candidates, prices)
            price = rate * (seconds[len(nodes) - 1] + catching_up)
            # A level also opens the way to the next, which is worth having if it is cheap.
            gain *= 1 + max(0.0, self._hit_rates[0] - price)
            if not nodes or (gain <= price and not retry):
                break
            candidates.inform(nodes, model.source.guess(nodes))
            spent += seconds[len(nodes) - 1]
            catching_up, retry = 0.0, False
        if spent:
            # Calibrated chances tell of a hopeless drafter much sooner than its hits and misses do.
            chances = [*candidates.model_chances(), *[0.0] * len(self._hit_rates)]
            self._hit_rates = [
                0.85 * old + 0.15 * new for old, new in zip(self._hit_rates, chances, strict=False)
            ]
        return spent

    def _ranked(self, candidates: Candidates) -> list[int]:
        """The nodes that the target can run together, best first. No node is worth more than its parent."""
        if self._target.traits.draft_shapes == "chains":
            return candidates.best_chain()
        return sorted(range(len(candidates.tree)), key=lambda node: -candidates.worths[node])

    def _next_level(
        self, model: DraftModel, candidates: Candidates, prices: NDArray[np.float64]
    ) -> tuple[list[int], float]:
        """The nodes that the small model should see next, and the tokens that this should gain."""
        ranked, worths = self._ranked(candidates), candidates.worths
        hit_rates = self._hit_rates[: 1 if self._target.traits.draft_shapes == "chains" else None]
        unseen = [node for node in ranked if node not in candidates.model_odds and candidates.can_grow(node)]
        nodes = model.source.runnable(unseen)[:_MAX_LEVEL]
        known = [worths[node] for node in ranked]
        imagined = [*known, *(candidates.unclaimed(node) * hit for node in nodes for hit in hit_rates)]
        rows, value = _best_size(imagined, prices)
        cut = sorted(imagined, reverse=True)[rows - 1]
        nodes = [node for node in nodes if node == ROOT or worths[node] * hit_rates[0] >= 0.8 * cut]
        return nodes, value - _best_size(known, prices)[1]


def _beside(costs: NDArray[np.float64], others: int) -> NDArray[np.float64]:
    """The pass's seconds for each size of a tree, beside so many other rows."""
    return costs[min(others, len(costs) - _MAX_GUESSES - 1) :][: _MAX_GUESSES + 1]


def _best_size(worths: Sequence[float], prices: NDArray[np.float64]) -> tuple[int, float]:
    """How many of the worthiest nodes to run, and their expected tokens less the price."""
    best = sorted(worths, reverse=True)[: len(prices)]
    values = np.cumsum(best) - prices[: len(best)]
    return int(values.argmax()) + 1, float(values.max())
