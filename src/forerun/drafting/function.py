"""Guesses from a function of the user's."""

import operator
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from forerun.decoding.tree import DraftTree
from forerun.drafting.costs import RETRY_SHARE, PassCosts
from forerun.drafting.source import Odds
from forerun.errors import ForerunError

DraftFunction = Callable[[list[int]], Iterable[int]]

MAX_GUESSES = 64
_ODDS = 1.0  # until the planner has seen how often the function is right
# In plain passes. A right guess saves less than one, since its row is not quite free.
_FIRST_CREDIT, _MOST_CREDIT, _SAVED = 2.0, 8.0, 0.8


class Function:
    def __init__(self, function: DraftFunction, vocab_size: int) -> None:
        self._function = function
        self._vocab_size = vocab_size
        self._tree = DraftTree(0)
        self._chain: tuple[int, ...] = ()

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        self._tree = tree
        try:
            guesses = self._function(list(tokens))
            self._chain = tuple(operator.index(token) for token in islice(guesses, MAX_GUESSES))
        except Exception as error:
            raise ForerunError(
                f"The draft function failed with {error!r}; it must return a list of token ids."
            ) from error
        for token in self._chain:
            if not 0 <= token < self._vocab_size:
                raise ForerunError(
                    f"The draft function returned {token}; token ids run from 0 to {self._vocab_size - 1}."
                )

    def guess(self, nodes: Sequence[int]) -> list[Odds]:
        paths = [self._tree.paths[node] for node in nodes]
        return [
            {self._chain[len(path)]: _ODDS}
            if len(path) < len(self._chain) and path == self._chain[: len(path)]
            else {}
            for path in paths
        ]

    def close(self) -> None:
        pass


class Rationed(Function):
    """Called only while its right guesses have saved more time than its calls have taken.

    A small allowance for each token lets a function that has lost try again, rarely.
    """

    def __init__(self, function: DraftFunction, vocab_size: int, costs: PassCosts) -> None:
        super().__init__(function, vocab_size)
        self._costs = costs
        self._length = 0
        self._credit = _FIRST_CREDIT

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        if self._length:
            new = tokens[self._length :]
            right = len(DraftTree(0, self._chain).walk(new)) - 1
            self._credit = min(_MOST_CREDIT, self._credit + _SAVED * right + RETRY_SHARE * len(new))
        self._tree, self._length, self._chain = tree, len(tokens), ()
        if self._credit > 0:
            started = time.perf_counter()
            super().begin(tokens, tree)
            self._credit -= (time.perf_counter() - started) / self._costs.seconds()[0]
