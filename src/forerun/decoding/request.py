"""One reply to decode, and what is counted about it."""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.beam import BeamSearch
from forerun.decoding.choices import ChoiceSearch
from forerun.decoding.engine import EncoderInput
from forerun.decoding.privacy import Privacy
from forerun.decoding.rules import Rule, coupled
from forerun.decoding.sampling import Sampler
from forerun.decoding.scoring import ScoreTree
from forerun.decoding.trace import Tracer
from forerun.decoding.tree import DraftTree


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
    reasoning_tokens: int = 0  # those of `new_tokens` that make up the reply's `reasoning`


class Listener(Protocol):
    """Where a request's tokens go."""

    def token(self, token: int, logits: NDArray[np.float32], drafted: bool, /) -> bool:
        """Take the next token and the target's raw logits for its position. True ends the request."""

    def end(self, outcome: Stats | BaseException, /) -> None:
        """Called exactly once, last."""


@dataclass(frozen=True)
class Blank:
    """A place in the prompt that the target fills with its best of some tokens: Whisper's language."""

    place: int
    among: Sequence[int]


@dataclass(frozen=True)
class DraftSettings:
    """What a request asks of the model's drafter."""

    length: int | None = None  # of a fixed chain; without one, the planner sizes each tree
    sampled: bool = False  # the chain is drawn from the draft model's distribution, as in Algorithm 1
    prediction: Sequence[int] = ()


OwnDrafts: TypeAlias = Callable[[Sequence[int], int], DraftTree]
"""From the tokens so far to a draft tree of at most that depth, without the model's drafter."""


@dataclass(eq=False)
class Request:
    """Plain decoding is a request without `draft`. Any thread may set `paused` and `cancelled`."""

    prompt: Sequence[int]
    max_tokens: int
    sampler: Sampler
    listener: Listener
    draft: DraftSettings | OwnDrafts | None = None
    rule: Rule = coupled
    encoder_input: EncoderInput | None = None
    end_tokens: Set[int] = frozenset()  # the listener will end it at these, so nothing is drafted after them
    blank: Blank | None = None
    privacy: Privacy | None = None  # where other clients share the prefix cache
    search: BeamSearch | None = None  # takes the place of the rule
    score_tree: ScoreTree | None = None  # so does this, and the listener gets the token of each edge
    choices: ChoiceSearch | None = None  # so does this, where the answer begins
    after: "Request | None" = None  # it waits until that one has ended
    group: Hashable = None  # the requests of one call share a group, and groups take turns
    successors: "Callable[[], Sequence[Request]] | None" = None  # made and queued when this one starts to run
    tracer: Tracer | None = None
    paused: bool = False  # its reader is behind, so it gets no more tokens for now
    cancelled: bool = False
    on_pass: Callable[[Stats], object] | None = None  # gets the statistics before each pass's tokens go out
    ended: bool = False

    @property
    def held_logits(self) -> int:
        """The rows that it takes however many run beside it. The planner's trees shrink instead."""
        if self.search is not None:
            return self.search.held_logits
        if self.score_tree is not None:
            return self.score_tree.rows
        chain = 1 + (self.draft.length or 0 if isinstance(self.draft, DraftSettings) else 0)
        return max(chain, self.choices.held_logits if self.choices else 0)
