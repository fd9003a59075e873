"""One request's part in the planner's search: its draft sources, and all that it has learnt about them."""

from collections.abc import Sequence

from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT
from forerun.drafting.calibration import Calibration
from forerun.drafting.candidates import Candidates
from forerun.drafting.draft_model import DraftModel, DraftRound, Passes
from forerun.drafting.ledger import Ledger
from forerun.drafting.source import DraftSource

MAX_DRAFT_TOKENS = 47  # in one tree
_MAX_LEVEL = 6  # its nodes in one pass of the draft model
CONTEXT_GAIN = 0.5  # of the time that drafting saves, what a full context adds to a truncated one


class Plan:
    """Nothing that it learns passes to another request."""

    def __init__(
        self, sequence: SequenceState, sources: Sequence[DraftSource], model: DraftModel | None, chains: bool
    ) -> None:
        """With `chains`, the target cannot run a tree."""
        self.sequence, self.ledger = sequence, Ledger(sequence.request)
        self.hit_rates = list(model.hit_rates[: 1 if chains else None]) if model else []
        self.round: DraftRound | None = None
        self._sources, self._model, self._chains = sources, model, chains
        self._calibration = Calibration()
        self._length = 0
        self.candidates: Candidates

    @property
    def horizon(self) -> int:
        return min(self.sequence.max_depth, self.ledger.horizon)

    @property
    def used_model(self) -> bool:
        return ROOT in self.candidates.expanded

    def begin(self, rows_per_pass: float) -> None:
        """The draft model prefills `rows_per_pass` in the time of a plain pass."""
        tokens, ledger = self.sequence.tokens, self.ledger
        if self._length:
            self._learn(tokens[self._length :])
        self._length = len(tokens)
        depth = min(self.sequence.max_depth, MAX_DRAFT_TOKENS)
        self.candidates = Candidates(tokens, depth, self._sources, self._calibration)
        if self._model is not None:
            worth = min(CONTEXT_GAIN * self.horizon * (1 - 1 / ledger.speedup), max(0.0, ledger.credit))
            self.round = self._model.begin(self.sequence, tokens, self.candidates.tree, worth * rows_per_pass)

    def ranked(self) -> list[int]:
        """The draft tokens that the target can run together, best first, and so parents first."""
        candidates = self.candidates
        return (candidates.best_chain() if self._chains else candidates.ranked())[1 : MAX_DRAFT_TOKENS + 1]

    def frontier(self) -> list[int]:
        """The nodes that the draft model could expand next."""
        candidates = self.candidates
        nodes = [
            node
            for node in (ROOT, *self.ranked())
            if node not in candidates.expanded and candidates.can_grow(node)
        ]
        return self.round.runnable(nodes)[:_MAX_LEVEL] if self.round and not self.sequence.done else []

    def imagined(self, nodes: Sequence[int], *, sure: bool) -> list[float]:
        """The worths of the children that expanding these nodes would add."""
        first, *others = self.hit_rates
        shift = first if sure else -first
        chances = [first + shift * (1 - first), *(rate * (1 - shift) for rate in others)]
        return [self.candidates.unclaimed(node) * chance for node in nodes for chance in chances]

    def expand(self, nodes: Sequence[int]) -> Passes:
        assert self.round is not None
        yield from self.round.expand(nodes)
        self.candidates.inform({node: self.round.odds(node) for node in nodes})

    def _learn(self, tokens: Sequence[int]) -> None:
        self.ledger.earn(len(tokens))
        self.candidates.learn(tokens)
        if self.used_model:
            # Calibrated chances tell of a hopeless draft model much sooner than its hits and misses do.
            chances = [*self.candidates.model_chances(), *[0.0] * len(self.hit_rates)]
            self.hit_rates = [
                0.85 * old + 0.15 * new for old, new in zip(self.hit_rates, chances, strict=False)
            ]
