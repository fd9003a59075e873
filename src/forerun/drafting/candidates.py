"""One round's tree of all that the sources have suggested, and what each node is worth."""

import math
from collections.abc import Sequence

from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.calibration import Calibration, Tally
from forerun.drafting.source import Odds, Source

# No machine has rows so cheap that a guess below this earns one.
_LEAST_WORTH = 0.02
_WORTH_FOLLOWING = 0.08


class Candidates:
    """A node's worth is the chance that the target walks to it: the product along its path.

    The free sources are asked about every promising node as it appears. The small model's
    odds come in through `inform`.
    """

    def __init__(
        self, tokens: Sequence[int], depth: int, free: Sequence[Source], calibration: Calibration
    ) -> None:
        self.tree = DraftTree(tokens[-1])
        self.depth = depth
        self.worths = [1.0]
        self.model_odds: dict[int, Odds] = {}
        self._free = free
        self._calibration = calibration
        self._free_odds: dict[int, dict[int, tuple[float, int]]] = {}  # token: log-odds and source
        self._chances = [1.0]
        self._claims: dict[int, tuple[float, Tally]] = {}
        for source in free:
            source.begin(tokens, self.tree)
        self._spread(set())

    def inform(self, nodes: Sequence[int], odds: Sequence[Odds]) -> None:
        self.model_odds.update(zip(nodes, odds, strict=True))
        self._spread(set(nodes))

    def can_grow(self, node: int) -> bool:
        return len(self.tree.paths[node]) < self.depth and self.worths[node] >= _WORTH_FOLLOWING

    def unclaimed(self, node: int) -> float:
        """The chance that the target walks to `node` and on to none of its children."""
        return self.worths[node] - sum(self.worths[child] for child in self.tree.children[node].values())

    def best_chain(self) -> list[int]:
        """The path from the root that always takes the worthiest child."""
        nodes = [ROOT]
        while children := self.tree.children[nodes[-1]].values():
            nodes.append(max(children, key=self.worths.__getitem__))
        return nodes

    def model_chances(self) -> list[float]:
        """Of the small model's guesses below the root, best first."""
        guesses = self.tree.children[ROOT].items()
        return sorted(
            (self.worths[node] for token, node in guesses if token in self.model_odds[ROOT]), reverse=True
        )

    def learn(self, chosen: Sequence[int]) -> None:
        """Tally the guesses along the target's path, whether or not they were in its pass."""
        for node, token in zip(self.tree.walk(chosen), chosen, strict=False):
            for guess, child in self.tree.children[node].items():
                claim, tally = self._claims[child]
                tally.add(claim, guess == token)

    def _spread(self, changed: set[int]) -> None:
        """Parents come first, so one sweep settles every worth, the new nodes' too."""
        for node, parent in enumerate(self.tree.parents):
            if node != ROOT:
                self.worths[node] = self.worths[parent] * self._chances[node]
            if node not in self._free_odds and self.can_grow(node):
                self._ask_free(node)
                self._weigh(node)
            elif node in changed:
                self._weigh(node)

    def _ask_free(self, node: int) -> None:
        found = self._free_odds[node] = {}
        for index, source in enumerate(self._free):
            for token, odds in source.guess([node])[0].items():
                found[token] = max((odds, index), found.get(token, (odds, index)))

    def _weigh(self, node: int) -> None:
        free, model = self._free_odds[node], self.model_odds.get(node)
        scores = {token: odds for token, (odds, _) in free.items()}
        if model:
            scores = model | {token: _joined(odds, model.get(token)) for token, odds in scores.items()}
        peak = max([0.0, *scores.values()])
        total = math.exp(-peak) + sum(math.exp(score - peak) for score in scores.values())
        guesses = {}
        for token, score in scores.items():
            claim = math.exp(score - peak) / total
            if claim * self.worths[node] >= _LEAST_WORTH or token in self.tree.children[node]:
                child = self.tree.add(node, token)
                tally = self._calibration.tally(
                    (bool(model), free[token][1] if token in free else None), claim
                )
                self._claims[child] = claim, tally
                guesses[child] = tally.corrected(claim)
        new = [0.0] * (len(self.tree) - len(self.worths))
        self.worths += new
        self._chances += new
        excess = max(1.0, sum(guesses.values()))
        for child, chance in guesses.items():
            self._chances[child] = chance / excess


def _joined(free: float, model: float | None) -> float:
    """The log-odds of a free guess once the model has spoken, for it or not."""
    return 0.8 * free - 2.2 if model is None else model + 0.4 + 0.25 * max(0.0, free)
