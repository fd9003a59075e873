"""Guesses from a function of the user's."""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from forerun.decoding.tree import Tree
from forerun.drafting.source import Odds
from forerun.errors import ForerunError

DraftFunction = Callable[[list[int]], Iterable[int]]

MAX_GUESSES = 64
_ODDS = 1.0  # until the planner has seen how often the function is right


class Function:
    def __init__(self, function: DraftFunction, vocab_size: int) -> None:
        self._function = function
        self._vocab_size = vocab_size
        self._tree = Tree(0)
        self._chain: tuple[int, ...] = ()

    def begin(self, tokens: Sequence[int], tree: Tree) -> None:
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
