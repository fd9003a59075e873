"""Guesses about how a sequence goes on, and the protocol of those who make them."""

from collections.abc import Container, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

ROOT = 0


class DraftTree:
    """The root holds the sequence's last token, and every other node a guess. Parents come first."""

    def __init__(self, root: int, chain: Iterable[int] = ()) -> None:
        self.tokens = [root]
        self.parents = [-1]
        self.paths: list[tuple[int, ...]] = [()]
        self.children: list[dict[int, int]] = [{}]
        # The distribution that a node's token was drawn from. A node without one was certain.
        self.drawn_from: dict[int, NDArray[np.float64]] = {}
        self.grow(chain)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        """The child of `parent` that holds `token`, made if there was none."""
        node = self.children[parent].setdefault(token, len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.paths.append((*self.paths[parent], token))
            self.children.append({})
        return node

    def grow(self, tokens: Iterable[int]) -> int:
        """The node that `tokens` lead to from the root, made if there was none."""
        return reduce(self.add, tokens, ROOT)

    def ancestors(self, nodes: Iterable[int], known: Container[int]) -> list[int]:
        """Those above `nodes` and below any that is `known`, parents first."""
        found = set()
        for node in nodes:
            while (node := self.parents[node]) >= ROOT and node not in known and node not in found:
                found.add(node)
        return sorted(found)

    def walk(self, tokens: Iterable[int]) -> list[int]:
        """The root and the nodes below it, for as long as they hold `tokens`."""
        nodes = [ROOT]
        for token in tokens:
            if token not in self.children[nodes[-1]]:
                break
            nodes.append(self.children[nodes[-1]][token])
        return nodes

    def pruned(self, nodes: Iterable[int]) -> "DraftTree":
        """A tree of just these nodes, which must include their own ancestors."""
        tree = DraftTree(self.tokens[ROOT])
        moved = {ROOT: ROOT}
        for node in sorted(set(nodes) - {ROOT}):
            moved[node] = tree.add(moved[self.parents[node]], self.tokens[node])
        return tree


class Crowd(NamedTuple):
    """What shares a request's pass."""

    requests: int = 1  # all that run, itself included
    rows: int = 0  # in the others' trees
    reading: int = 0  # rows of prompts


ALONE = Crowd()


class Drafter(Protocol):
    """Guesses for one request. Under the coupled rule it can change only the speed."""

    def propose(self, tokens: Sequence[int], depth: int, crowd: Crowd) -> DraftTree:
        """A tree at most `depth` guesses deep. `tokens` extends those of the previous call."""

    def close(self) -> None:
        """Give up its caches. `propose` may follow, if the request was only made to wait."""
