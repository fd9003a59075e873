"""A function of the user's as a draft source."""

import operator
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from forerun.decoding.tree import DraftTree
from forerun.drafting import priors
from forerun.drafting.costs import RETRY_SHARE, PassCosts
from forerun.drafting.source import Odds
from forerun.errors import ForerunError

DraftFunction = Callable[[list[int]], Iterable[int]]

MAX_CHAIN = 64
# In plain passes. A right draft token saves less than one, since its row is not quite free.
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
            drafted = self._function(list(tokens))
            self._chain = tuple(operator.index(token) for token in islice(drafted, MAX_CHAIN))
        except Exception as error:
            raise ForerunError(
                f"The draft function failed with {error!r}; it must return a list of token ids."
            ) from error
        for token in self._chain:
            if not 0 <= token < self._vocab_size:
                raise ForerunError(
                    f"The draft function returned {token}; token ids run from 0 to {self._vocab_size - 1}."
                )

    def odds(self, node: int) -> Odds:
        path, chain = self._tree.paths[node], self._chain
        return (
            {chain[len(path)]: priors.FUNCTION}
            if len(path) < len(chain) and path == chain[: len(path)]
            else {}
        )


class Rationed(Function):
    """Called only while its right draft tokens have saved more time than its calls have taken.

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
