"""One round's tree of every suggested token, and what each node is worth."""

from collections.abc import Mapping, Sequence, Set

from forerun.decoding.tree import ROOT, DraftTree, Proposal
from forerun.drafting import priors
from forerun.drafting.calibration import Calibration, Origin, Tally
from forerun.drafting.priors import JointEvidence, log_odds
from forerun.drafting.source import DraftSource, Odds, claims, likeliest

# No machine has rows so cheap that a draft token below this earns one.
_LEAST_WORTH = 0.02
_WORTH_FOLLOWING = 0.08


class Candidates:
    """A node's worth is the chance that the target walks to it: the product along its path.

    The draft sources are asked about every promising node as it appears. The draft model's
    odds come in through `inform`.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        depth: int,
        end_tokens: Set[int],
        sources: Mapping[str, DraftSource],
        calibration: Calibration,
        row_price: float,
    ) -> None:
        self.tree = DraftTree(tokens[-1])
        self.depth, self._end_tokens = depth, end_tokens
        self._worth_following = min(1.0, max(_WORTH_FOLLOWING, row_price))  # no child is worth more
        self.worths = [1.0]
        self.expanded: dict[int, Odds] = {}  # the draft model's odds
        self._sources = sources
        self._calibration = calibration
        self._source_odds: dict[int, dict[str, Odds]] = {}
        self._chances = [1.0]
        self._claims: dict[int, tuple[float, Tally]] = {}
        for source in sources.values():
            source.begin(tokens, self.tree)
        self._spread(set())

    def inform(self, odds: Mapping[int, Odds]) -> None:
        self.expanded |= odds
        self._spread(set(odds))

    def can_grow(self, node: int) -> bool:
        shallow = len(self.tree.paths[node]) < self.depth
        return shallow and self.worths[node] >= self._worth_following and not self.ends(node)

    def ends(self, node: int) -> bool:
        """No token follows such a node, so its row would be wasted too."""
        return node != ROOT and self.tree.tokens[node] in self._end_tokens

    def unclaimed(self, node: int) -> float:
        """The chance that the target walks to `node` and on to none of its children."""
        return self.worths[node] - sum(self.worths[child] for child in self.tree.children[node].values())

    def ranked(self) -> list[int]:
        """The worthiest first. No node is worth more than its parent."""
        return sorted(range(len(self.tree)), key=lambda node: -self.worths[node])

    def best_chain(self) -> list[int]:
        """The path from the root that always takes the worthiest child."""
        nodes = [ROOT]
        while children := self.tree.children[nodes[-1]].values():
            nodes.append(max(children, key=self.worths.__getitem__))
        return nodes

    def model_chances(self) -> list[float]:
        """Of the draft model's tokens below the root, best first."""
        children = self.tree.children[ROOT].items()
        return sorted(
            (self.worths[node] for token, node in children if token in self.expanded[ROOT]), reverse=True
        )

    def proposal(self, node: int, model_name: str) -> Proposal:
        parent = self.tree.parents[node]
        everyone = {**self._source_odds[parent], model_name: self.expanded.get(parent, {})}
        names = [name for name, odds in everyone.items() if self.tree.tokens[node] in odds]
        return Proposal("+".join(sorted(names)), self._chances[node])

    def learn(self, chosen: Sequence[int]) -> None:
        """Tally the draft tokens along the target's path, whether or not they were in its pass."""
        for node, token in zip(self.tree.walk(chosen), chosen, strict=False):
            for drafted, child in self.tree.children[node].items():
                claim, tally = self._claims[child]
                tally.add(claim, drafted == token)

    def _spread(self, changed: set[int]) -> None:
        """Parents come first, so one sweep settles every worth, the new nodes' too."""
        for node, parent in enumerate(self.tree.parents):
            if node != ROOT:
                self.worths[node] = self.worths[parent] * self._chances[node]
            if node not in self._source_odds and self.can_grow(node):
                self._source_odds[node] = {name: source.odds(node) for name, source in self._sources.items()}
                self._weigh(node)
            elif node in changed:
                self._weigh(node)

    def _strongest(self, node: int) -> dict[int, tuple[float, int]]:
        """For each token that a draft source suggests, the highest log-odds and whose they are."""
        found: dict[int, tuple[float, int]] = {}
        for index, suggested in enumerate(self._source_odds[node].values()):
            for token, odds in suggested.items():
                found[token] = max((odds, index), found.get(token, (odds, index)))
        return found

    def _weigh(self, node: int) -> None:
        suggested, model = self._strongest(node), self.expanded.get(node)
        scores = {token: odds for token, (odds, _) in suggested.items()}
        if model:
            scores = model | {token: _joined(odds, model.get(token)) for token, odds in scores.items()}
        children, first = {}, likeliest(model) if model else None
        for token, claim in claims(scores).items():
            watched = token == first and not self._calibration.fitted  # its claim may be far too low
            if watched or claim * self.worths[node] >= _LEAST_WORTH or token in self.tree.children[node]:
                child = self.tree.add(node, token)
                source = suggested[token][1] if token in suggested else None
                tally = self._calibration.tally(
                    Origin(source, bool(model), token == first, node != ROOT), claim
                )
                self._claims[child] = claim, tally
                children[child] = tally.corrected(claim)
        new = [0.0] * (len(self.tree) - len(self.worths))
        self.worths += new
        self._chances += new
        excess = max(1.0, sum(children.values()))
        for child, chance in children.items():
            self._chances[child] = chance / excess


def _joined(source: float, model: float | None) -> float:
    """The log-odds of a draft source's token, once the draft model has spoken for it or not."""
    return log_odds(priors.DISPUTED if model is None else priors.AGREED, JointEvidence(source, model or 0.0))
