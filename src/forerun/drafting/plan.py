"""One request's part in the planner's search: its draft sources, and all that it has learnt about them."""

from collections.abc import Mapping, Sequence

from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.calibration import Calibration
from forerun.drafting.candidates import Candidates
from forerun.drafting.draft_model import DraftModel, DraftRound, Passes, source_name
from forerun.drafting.ledger import Ledger
from forerun.drafting.source import DraftSource

MAX_DRAFT_TOKENS = 47  # in one tree
_MAX_LEVEL = 6  # its nodes in one pass of the draft model
CONTEXT_GAIN = 0.5  # of the time that drafting saves, what a full context adds to a truncated one
_FIRST_HORIZON, _LONGEST_HORIZON = 32, 128  # tokens
_TOKENS_OF_SPEECH = 3.5  # in a second


def horizon(sequence: SequenceState) -> int:
    """How many more tokens to count on. A reply that has gone on for long will go on for longer."""
    if (given := sequence.request.encoder_input) is None:
        return min(sequence.max_depth, _FIRST_HORIZON + 2 * sequence.stats.new_tokens)
    # A translation, a summary or a transcript is about as long as what it is made from.
    length = 1 + int(len(given.tokens) + given.seconds * _TOKENS_OF_SPEECH)
    return min(sequence.max_depth, length, _LONGEST_HORIZON)


class Plan:
    """Nothing that it learns passes to another request."""

    def __init__(
        self,
        sequence: SequenceState,
        sources: Mapping[str, DraftSource],
        model: DraftModel | None,
        chains: bool,
        ledger: Ledger,
    ) -> None:
        """With `chains`, the target cannot run a tree."""
        self.sequence, self.ledger = sequence, ledger
        self.hit_rates = list(model.hit_rates[: 1 if chains else None]) if model else []
        self._round: DraftRound | None = None
        self._sources, self._model, self._chains = sources, model, chains
        self.slots = model.slots if model else 1
        self._calibration = Calibration(fitted=not (model and model.is_head))
        self.row_price = 0.0  # in tokens, the least that a row cost in the last round
        self._length = 0
        self.candidates: Candidates

    @property
    def used_model(self) -> bool:
        return ROOT in self.candidates.expanded

    @property
    def backlog(self) -> int:
        return 0 if self._round is None or self.used_model else self._round.backlog

    def begin(self, rows_per_pass: float) -> None:
        """The draft model prefills `rows_per_pass` in the time of a plain pass."""
        tokens, ledger = self.sequence.tokens, self.ledger
        if self._length:
            self._learn(tokens[self._length :])
        self._length = len(tokens)
        depth = min(self.sequence.max_depth, MAX_DRAFT_TOKENS)
        ends = self.sequence.request.end_tokens
        self.candidates = Candidates(tokens, depth, ends, self._sources, self._calibration, self.row_price)
        if self._model is not None:
            worth = min(
                CONTEXT_GAIN * horizon(self.sequence) * (1 - 1 / ledger.speedup), max(0.0, ledger.credit)
            )
            self._round = self._model.begin(
                self.sequence, tokens, self.candidates.tree, worth * rows_per_pass
            )

    def release(self) -> None:
        """The round holds on to the logits of a whole pass."""
        self._round = None

    def ranked(self) -> list[int]:
        """The draft tokens that the target can run together, best first, and so parents first."""
        candidates = self.candidates
        nodes = (candidates.best_chain() if self._chains else candidates.ranked())[1 : MAX_DRAFT_TOKENS + 1]
        return [node for node in nodes if not candidates.ends(node)]

    def tree(self, nodes: Sequence[int]) -> DraftTree:
        """Of the root and those candidates that got rows."""
        whole = self.candidates.tree
        tree = whole.pruned(nodes)
        if self.sequence.request.tracer is not None:
            name = source_name(self._model)
            for node in set(nodes) - {ROOT}:
                tree.proposals[tree.grow(whole.paths[node])] = self.candidates.proposal(node, name)
        return tree

    def frontier(self) -> list[int]:
        """The nodes that the draft model could expand next."""
        candidates = self.candidates
        nodes = [
            node
            for node in (ROOT, *self.ranked())
            if node not in candidates.expanded and candidates.can_grow(node)
        ]
        return self._round.runnable(nodes)[:_MAX_LEVEL] if self._round and not self.sequence.done else []

    def rows(self, nodes: Sequence[int]) -> int:
        assert self._round is not None
        return self._round.rows(nodes)

    def imagined(self, nodes: Sequence[int], *, sure: bool) -> list[float]:
        """The worths of the draft tokens that expanding these nodes would add."""
        first, *others = self.hit_rates
        shift = first if sure else -first
        chances = [first + shift * (1 - first), *(rate * (1 - shift) for rate in others)]
        # A block goes on below its first choice, down to its last slot.
        deeper = [chances[0] * first**depth for depth in range(1, self.slots)]
        paths = self.candidates.tree.paths
        return [
            self.candidates.unclaimed(node) * chance
            for node in nodes
            for chance in [*chances, *deeper[: self.slots - 1 - len(paths[node])]]
        ]

    def expand(self, nodes: Sequence[int]) -> Passes:
        """And after a block's pass all other nodes, since they take no rows."""
        assert self._round is not None
        while nodes:
            yield from self._round.expand(nodes)
            self.candidates.inform({node: self._round.odds(node) for node in nodes})
            nodes = self.frontier() if self.slots > 1 else []

    def _learn(self, tokens: Sequence[int]) -> None:
        self.ledger.earn(len(tokens))
        self.candidates.learn(tokens)
        if self.used_model:
            # Calibrated chances tell of a hopeless draft model much sooner than its hits and misses do.
            chances = [*self.candidates.model_chances(), *[0.0] * len(self.hit_rates)]
            self.hit_rates = [
                0.85 * old + 0.15 * new for old, new in zip(self.hit_rates, chances, strict=False)
            ]
