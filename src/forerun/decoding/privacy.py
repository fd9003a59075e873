"""How much of one client's KV cache another may reuse.

A hit shows in `cached_tokens` and in the time to the first token. If it could end at any token, a client
could guess another's prompt a token at a time. So it ends at a message's edge, or after a whole block.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK = 64
SINGLE_USE = "single use "  # starts a salt that no later call will have


def message_edges(tokens: Sequence[int] | NDArray[np.integer], turn_ends: Set[int]) -> list[int]:
    """The place after each token that ends a turn."""
    return (np.flatnonzero(np.isin(tokens, list(turn_ends))) + 1).tolist()


@dataclass(frozen=True)
class Privacy:
    """Of one sequence. Sequences with different salts share nothing."""

    salt: str
    turn_ends: Set[int] = frozenset()  # the checkpoint's, since a client could choose edges with its own
    prompt_length: int = 0
    opens_turn: bool = False  # the prompt is whole messages, and then the assistant's header

    @property
    def single_use(self) -> bool:
        return self.salt.startswith(SINGLE_USE)

    def edge(self, tokens: NDArray[np.int64]) -> int:
        """The last edge in a start of this sequence. Blocks count from the last message's edge."""
        start = max(message_edges(tokens, self.turn_ends), default=0)
        if self.opens_turn and start < self.prompt_length <= len(tokens):
            start = self.prompt_length
        return len(tokens) - (len(tokens) - start) % BLOCK

    def reusable(self, wanted: NDArray[np.int64], shared: int, length: int | None) -> int:
        """Of the `shared` tokens that `wanted` starts with. `length` is this sequence's, if it has ended."""
        if shared == len(wanted):
            whole = shared in (self.prompt_length, length)
        else:
            whole = shared == length and wanted[shared] in self.turn_ends  # a cut reply, as a past message
        return shared if whole else self.edge(wanted[:shared])
