"""An answer under a grammar of its own, after a preamble: the thinking, and any marker that opens the answer.

In one grammar, llguidance's greedy lexer would take the thinking for the start of a broad regex.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from forerun.text.grammar.matcher import Grammar


@dataclass
class Answer:
    """It begins with the first token that a complete preamble does not take.

    Without a `grammar` it may begin with any token, and the choices then take that token's place.
    """

    preamble: "Grammar | None"
    grammar: "Grammar | None"
    start: int | None = None  # the preamble's tokens, once `follow` has seen one more

    def allowed(self, reply: Sequence[int]) -> NDArray[np.bool_] | None:
        start = self._start(reply)
        if self.preamble is None or start < len(reply):
            return self.grammar.allowed(reply[start:]) if self.grammar else None
        if not self.preamble.is_complete(reply):
            return self.preamble.allowed(reply)
        if self.grammar is None or (first := self.grammar.allowed([])) is None:
            return None
        return first if (more := self.preamble.allowed(reply)) is None else first | more

    def forced(self, reply: Sequence[int]) -> int | None:
        start = self._start(reply)
        if self.preamble is None or start < len(reply):
            return self.grammar.forced(reply[start:]) if self.grammar else None
        return self.preamble.forced(reply)

    def begins_with(self, reply: Sequence[int], token: int) -> bool:
        """Whether it does so after a `reply` that is all preamble."""
        preamble = self.preamble
        return preamble is None or (
            preamble.is_complete(reply) and preamble.taken([*reply, token]) == len(reply)
        )

    def follow(self, reply: Sequence[int]) -> bool:
        if self.start is None and self.begins_with(reply[:-1], reply[-1]):
            self.start = len(reply) - 1
        if self.start is not None:
            return self.grammar is not None and self.grammar.follow(reply[self.start :])
        if self.preamble is not None:
            self.preamble.follow(reply)
        return False

    def copy(self) -> Self:
        preamble, grammar = (each and each.copy() for each in (self.preamble, self.grammar))
        return replace(self, preamble=preamble, grammar=grammar)

    def _start(self, reply: Sequence[int]) -> int:
        if self.start is not None:
            return self.start
        return 0 if self.preamble is None else self.preamble.taken(reply)
