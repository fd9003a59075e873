"""The draft tokens of one sequence, as a tree."""

from collections.abc import Container, Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = 0


class Proposal(NamedTuple):
    """Who suggested a draft token, and the estimated chance that it is accepted if its parent is."""

    source: str
    chance: float | None = None


class DraftTree:
    """The root holds the sequence's last token, and every other node a draft token. Parents come first."""

    def __init__(self, root: int, chain: Iterable[int] = ()) -> None:
        self.tokens = [root]
        self.parents = [-1]
        self.paths: list[tuple[int, ...]] = [()]
        self.children: list[dict[int, int]] = [{}]
        # The distribution that a node's token was drawn from. A node without one was certain.
        self.drawn_from: dict[int, NDArray[np.float64]] = {}
        self.proposals: dict[int, Proposal] = {}  # only a trace reads them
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
