"""One sequence to decode, and what is counted about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.beam import BeamSearch
from forerun.decoding.engine import EncoderInput, KVCache
from forerun.decoding.privacy import Privacy
from forerun.decoding.rules import Rule, coupled
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import Drafter


@dataclass(frozen=True)
class Stats:
    """How a reply was made. `target_passes` and `decode_seconds` cover all after the first token."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    target_passes: int = 0
    drafted: int = 0
    accepted: int = 0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0


class Listener(Protocol):
    """Where a request's tokens go."""

    def token(self, token: int, logits: NDArray[np.float32], guessed: bool) -> bool:
        """Take the next token and the target's raw logits for its position. True ends the request."""

    def end(self, outcome: Stats | BaseException) -> None:
        """Called exactly once, last."""


@dataclass(frozen=True)
class Blank:
    """A place in the prompt that the target fills with its best of some tokens: Whisper's language."""

    place: int
    among: Sequence[int]


@dataclass(eq=False)
class Request:
    """Plain decoding is a request without a drafter. Any thread may set `paused` and `cancelled`."""

    prompt: Sequence[int]
    max_tokens: int
    sampler: Sampler
    listener: Listener
    drafter: Drafter | None = None
    rule: Rule = coupled
    encoder_input: EncoderInput | None = None
    blank: Blank | None = None
    privacy: Privacy | None = None  # where other clients share the prefix cache
    search: BeamSearch | None = None  # takes the place of the drafter and the rule
    after: "Request | None" = None  # it waits until that one has ended
    cache: KVCache | None = None  # the target's, while it runs; its drafter may fork it
    group: object = None  # the requests of one call, which take turns with other groups as one
    paused: bool = False  # its reader is behind, so it gets no more tokens for now
    cancelled: bool = False
    ended: bool = False
