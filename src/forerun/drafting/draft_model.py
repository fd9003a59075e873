"""The protocol of every drafter that runs a model. The planner knows nothing else of them."""

from collections.abc import Generator, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import Output, Rows
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import DraftTree
from forerun.drafting.costs import TimedEngine
from forerun.drafting.source import Odds

Passes: TypeAlias = Generator[Rows, Output, None]
"""Work that yields its rows for each pass that it needs, so that other sequences can share the pass."""


class DraftRound(Protocol):
    """A draft model at work on one sequence's tree. It runs nothing until it is asked to `expand`."""

    @property
    def backlog(self) -> int:
        """The rows that it must prefill before it can expand the root, its encoder's too."""

    def prefill(self, rows: int, /) -> Passes:
        """Run up to so many rows of its backlog."""

    def runnable(self, nodes: Sequence[int], /) -> list[int]:
        """Those of `nodes` that it can expand together."""

    def rows(self, nodes: Sequence[int], /) -> int:
        """What expanding these would add to a pass, besides the backlog."""

    def expand(self, nodes: Sequence[int], /) -> Passes:
        """Find what may follow these nodes. Each is expanded once, and never before its parent."""

    def odds(self, node: int, /) -> Odds:
        """After a node of the last `expand`, in the target's tokens."""

    def distribution(self, node: int, /) -> NDArray[np.float64] | None:
        """The paper's q after such a node, over the target's vocabulary. None if there is no sound one."""


class DraftModel(Protocol):
    """It serves all of a target's sequences, and lets nothing of one's text reach another's draft tokens."""

    @property
    def engine(self) -> TimedEngine: ...

    @property
    def hit_rates(self) -> Sequence[float]:
        """How often its first, second and third choice is usually right."""

    @property
    def is_head(self) -> bool:
        """A head drafts only after the tokens that the target has committed, and has no fitted priors."""

    @property
    def slots(self) -> int:
        """The levels of a tree that one pass gives."""

    @property
    def prefix_caches(self) -> Sequence[PrefixCache]: ...

    def begin(
        self, sequence: SequenceState, tokens: Sequence[int], tree: DraftTree, prefill: float, /
    ) -> DraftRound:
        """`tree` will grow below the last of `tokens`. It pays to `prefill` only so many rows of context."""

    def release(self, sequence: SequenceState, /) -> None:
        """Give up its KV cache, and all else if the sequence is done."""


def source_name(model: DraftModel | None) -> str:
    """What a trace calls it."""
    return "head" if model and model.is_head else "model"
