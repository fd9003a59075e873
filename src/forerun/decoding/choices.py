"""`choices=`: a best-first search for the choice that the target scores highest, or for a sampled one.

Every token lowers a score, so what is known of a spelling bounds it. The search scores only those that can
still matter, and so its result does not depend on how it cuts them into passes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.engine import KVCache, Logits, Rows, chain_parents
from forerun.decoding.noise import noisy_argmax
from forerun.decoding.sampling import Sampling, filtered, log_softmax, require_sound
from forerun.decoding.tree import ROOT, DraftTree
from forerun.errors import ForerunError

Path = tuple[int, ...]

_NEGLIGIBLE = 14.0  # Sampling leaves out what has less than exp(-14) of the best choice's chance.
_WORTH_A_ROW = 5.0  # how far below the best open spelling another may lie, and still share its pass


class Chosen(NamedTuple):
    choice: int
    tokens: Path
    reply_length: int  # with all of them, which max_tokens may not leave room for


class ChoiceSearch:
    """After `start`, and until it has its `steps`, a round is `tree`, `rows` and `verify`.

    Its rows run on a fork of the KV cache, so it needs no engine to roll them back.
    """

    def __init__(
        self,
        spellings: Mapping[Path, int],
        sampling: Sampling,
        key: int,
        runs_trees: bool,
        is_due: Callable[[Sequence[int], int], bool] | None,
    ) -> None:
        """`is_due` tells whether a token, after a reply, would begin the answer. Without it, any would."""
        self.is_due = is_due or (lambda reply, token: True)
        self.held_logits = max(map(len, spellings))  # A pass holds at least one spelling whole.
        self.chosen: Chosen | None = None
        self.steps: list[tuple[int, NDArray[np.float32]]] = []  # its tokens, each with its logits
        self._spellings, self._sampling, self._runs_trees = spellings, sampling, runs_trees
        self._key = key
        self._trie, self._tree = DraftTree(0), DraftTree(0)
        self._ends: dict[Path, tuple[list[int], float]] = {}  # each spelling's nodes, and its bias
        self._scores = {ROOT: 0.0}  # of the nodes whose parent has run
        self._stops: dict[int, float] = {}  # the log of the chance that no child follows a node that has run
        self._open: list[tuple[float, Path]] = []
        self._first: NDArray[np.float32] | None = None
        self._fork: KVCache | None = None
        self._length = self._room = 0

    @property
    def has_started(self) -> bool:
        return self._first is not None

    def start(self, logits: NDArray[np.float32], length: int, room: int) -> None:
        """The reply has `length` tokens, these logits for the next, and `room` for so many more."""
        self._first, self._length, self._room = logits.copy(), length, room
        for path in self._spellings:
            if (bias := sum(self._sampling.logit_bias.get(token, 0.0) for token in path)) > -np.inf:
                self._trie.grow(path[:room])
                self._ends[path] = self._trie.walk(path[:room]), bias
        if not self._ends:
            raise ForerunError("logit_bias bans a token of every choice; ban fewer.")
        self._learn(ROOT, logits)
        self._narrow(None)

    def tree(self, root: int, most_rows: int) -> DraftTree:
        """The best open spellings. Once none is left, the chosen one, for its logits."""
        tree = self._tree = DraftTree(root)
        if self.chosen is not None:
            tree.grow(self.chosen.tokens[:-1])
        for bound, path in self._open:
            last = self._ends[path][0][-1]
            run = self._trie.paths[last if self._trie.children[last] else self._trie.parents[last]]
            is_full = not self._runs_trees or len(tree) + len(run) > most_rows
            if len(tree) > 1 and (is_full or bound < self._open[0][0] - _WORTH_A_ROW):
                break
            tree.grow(run)
        return tree

    def rows(self, kv_cache: KVCache, tokens: Sequence[int]) -> Rows:
        fork = self._fork = kv_cache.fork(kv_cache.length)
        missing, tree = list(tokens[fork.length :]), self._tree
        parents = chain_parents(len(missing)) + [len(missing) + parent - 1 for parent in tree.parents[1:]]
        return Rows(fork, missing + tree.tokens[1:], parents, len(tree) - 1)

    def verify(self, logits: Logits) -> None:
        for row, path in enumerate(self._tree.paths[1:]):
            if (node := self._trie.walk(path)[-1]) not in self._stops:
                self._learn(node, logits.row(row))
        self._narrow(logits)
        if self._fork is not None:
            self._fork.close()

    def _learn(self, node: int, logits: NDArray[np.float32]) -> None:
        logprobs, children = log_softmax(require_sound(logits)), self._trie.children[node]
        for token, child in children.items():
            self._scores[child] = self._scores[node] + float(logprobs[token])
        logprobs[list(children)] = -np.inf
        self._stops[node] = float(numerics.log(numerics.total(numerics.exp(logprobs))))

    def _bound(self, path: Path) -> tuple[float, bool]:
        """The most that the spelling can score, and whether that is its score."""
        nodes, bias = self._ends[path]
        known = next(node for node in reversed(nodes) if node in self._scores)
        if known == nodes[-1] and known in self._stops:  # It starts a longer spelling.
            return bias + (self._scores[known] + min(self._stops[known], 0.0)), True
        return bias + self._scores[known], known == nodes[-1] and not self._trie.children[known]

    def _narrow(self, logits: Logits | None) -> None:
        bounds = {path: self._bound(path) for path in self._ends}
        best = max((score for score, is_exact in bounds.values() if is_exact), default=-np.inf)
        floor = best - _NEGLIGIBLE * self._sampling.temperature
        left = {path: bound for path, (bound, _) in bounds.items() if bound >= floor}
        self._open = sorted(((left[path], path) for path in left if not bounds[path][1]), reverse=True)
        if self._open:
            return
        chosen = self.chosen = self._choose(left)
        nodes = self._tree.walk(chosen.tokens[:-1])
        if len(nodes) == len(chosen.tokens) and self._first is not None:
            later = [] if logits is None else [logits.row(node - 1).copy() for node in nodes[1:]]
            self.steps = list(zip(chosen.tokens, [self._first, *later], strict=True))

    def _choose(self, left: Mapping[Path, float]) -> Chosen:
        best = {self._spellings[path]: path for path in sorted(left, key=left.__getitem__)}
        scores = np.full(max(best) + 1, -np.inf)
        scores[list(best)] = [left[path] for path in best.values()]
        choice = int(scores.argmax())
        if self._sampling.temperature > 0:
            # No token has a negative position, so this noise has decided nothing before.
            choice = noisy_argmax(filtered(scores, self._sampling), self._key, -1)
        return Chosen(choice, best[choice][: self._room], self._length + len(best[choice]))
