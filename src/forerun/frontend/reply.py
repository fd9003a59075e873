"""What a call returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from forerun.decoding.request import Stats


@dataclass(frozen=True)
class TokenLogprob:
    """From the target's raw logits, before any penalty, filter or temperature."""

    token_id: int
    token: str
    logprob: float
    top: list["TokenLogprob"] = field(default_factory=list)
    bytes: list[int] = field(default_factory=list)  # of the token, which may hold only part of a character


@dataclass(frozen=True)
class Piece:
    """One step of a stream. Its text may lag its tokens, while a character or stop string is open."""

    text: str
    token_ids: list[int]
    guessed: bool
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI's deltas
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True)
class Reply:
    """`token_ids` includes the end token. The same `seed` and settings give this reply again."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    seed: int
    stats: Stats
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in an OpenAI message
    exact: bool = True  # False where lenience let the drafter change the distribution
