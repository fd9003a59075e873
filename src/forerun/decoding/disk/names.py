"""Where a prefix is cut into files, and what each file is called.

A name is a hash of all tokens up to some place, so conversations share the files of their common opening.
Under a salt that place is an edge, or the end of a whole prompt. So finding a file proves no shorter guess
than a hit in memory does.
"""

import hashlib
import json
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Literal, NamedTuple

from forerun.decoding.prefix import Prefix
from forerun.decoding.privacy import BLOCK, message_edges


class Key(NamedTuple):
    """A *block* has the slots between two edges. A *tail* has those past the last edge, and the state."""

    kind: Literal["block", "tail", "tail of a whole prompt"]
    end: int  # the tokens that a prompt must share to find it


class Names:
    def __init__(self, prefix: Prefix) -> None:
        self.tokens, self._privacy = prefix.tokens.astype("<i4"), prefix.privacy
        turn_ends = prefix.privacy.turn_ends if prefix.privacy else set()
        starts = [0, *message_edges(self.tokens, turn_ends), len(self.tokens) + 1]
        # A reply's blocks count from its message's start, as they will when the next turn brings it back.
        self.edges = [edge for start, end in pairwise(starts) for edge in range(start, end, BLOCK)]
        owner = json.dumps([prefix.privacy and prefix.privacy.salt, sorted(turn_ends)])
        self._hashes = [hashlib.sha256(hashlib.sha256(owner.encode()).digest())]
        for start, end in pairwise(self.edges):
            self._hashes.append(self._hashes[-1].copy())
            self._hashes[-1].update(self.tokens[start:end].data)

    def blocks(self, length: int) -> int:
        """The whole ones in so many tokens."""
        return bisect_right(self.edges, length) - 1

    def block(self, index: int) -> Key:
        return Key("block", self.edges[index + 1])

    def tail(self, length: int) -> Key | None:
        """Of a KV cache of so many tokens. A reply that was cut before its next edge has none."""
        if (privacy := self._privacy) is None:
            return Key("tail", length)
        edge = next(iter(self.edges[bisect_left(self.edges, length) :]), None)
        if length <= privacy.prompt_length and (edge is None or privacy.prompt_length < edge):
            return Key("tail" if privacy.opens_turn else "tail of a whole prompt", privacy.prompt_length)
        return None if edge is None else Key("tail", edge)

    def name(self, key: Key, fingerprint: str) -> str:
        index = self.blocks(key.end)
        tokens = self._hashes[index].copy()
        tokens.update(self.tokens[self.edges[index] : key.end].data)
        return hashlib.sha256(f"{fingerprint} {key.kind} {tokens.hexdigest()}".encode()).hexdigest()
