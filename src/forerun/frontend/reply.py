"""What a call returns."""

import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from forerun.decoding.request import Stats as Stats
from forerun.decoding.trace import Round
from forerun.frontend.notebook import block


class PackedTop(NamedTuple):
    """A position's best tokens, in 20 bytes each. As records they take over 400."""

    ids: "array[int]"
    logprobs: "array[float]"
    data: list[bytes]


@dataclass(frozen=True)
class TokenLogprob:
    """From the target's raw logits, before any penalty, filter or temperature."""

    token_id: int
    token: str
    logprob: float
    top: list["TokenLogprob"] = field(default_factory=list)
    bytes: list[int] = field(default_factory=list)  # of the token, which may hold only part of a character


def _unpacked_top(record: TokenLogprob) -> list[TokenLogprob]:
    if isinstance(top := vars(record)["top"], PackedTop):
        top = vars(record)["top"] = [logprob_record(*each, []) for each in zip(*top, strict=True)]
    return cast("list[TokenLogprob]", top)


# The field may hold a `PackedTop`, whose records are made when it is first read.
TokenLogprob.top = property(_unpacked_top, lambda record, top: vars(record).update(top=top))  # type: ignore[assignment]


def logprob_record(
    token: int, logprob: float, data: bytes, top: list[TokenLogprob] | PackedTop
) -> TokenLogprob:
    return TokenLogprob(token, data.decode(errors="backslashreplace"), logprob, cast("Any", top), list(data))


def top_pairs(record: TokenLogprob) -> Iterable[tuple[int, float]]:
    """The ids and log-probabilities of `record.top`, which stays packed."""
    if isinstance(top := vars(record)["top"], PackedTop):
        return zip(top.ids, top.logprobs, strict=True)
    return [(each.token_id, each.logprob) for each in top]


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
    finish_reason: Literal["stop", "length", "tool_calls", "unfinished"]
    seed: int
    stats: Stats
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in an OpenAI message
    exact: bool = True  # False where lenience let the drafter change the distribution
    stop_string: str | None = None  # the one that ended the reply
    trace: list[Round] | None = None

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        stats, marks = self.stats, vars(self).get("_draft_marks", DraftMarks())
        calls = "\n".join(json.dumps(call, ensure_ascii=False) for call in self.tool_calls)
        summary = (
            f"{stats.new_tokens} tokens, of which {stats.accepted} are accepted draft tokens (green); "
            f"{stats.target_passes} target passes; finish reason: {self.finish_reason}"
        )
        thinking, answer = block(self.reasoning, marks.reasoning, dim=True), block(self.text, marks.text)
        return thinking + answer + block(calls) + block(summary + "; not exact" * (not self.exact), dim=True)


class DraftMarks:
    """For each character of a reply, whether it came with an accepted draft token."""

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.reasoning, self.text = bytearray(), bytearray()
        for piece in pieces:
            self.add(piece)

    def add(self, piece: Piece) -> None:
        self.reasoning += bytes([piece.guessed]) * len(piece.reasoning)
        self.text += bytes([piece.guessed]) * len(piece.text)

    def mark(self, reply: Reply) -> Reply:
        """They are no field of it, since only a notebook reads them."""
        vars(reply)["_draft_marks"] = self
        return reply


@dataclass(frozen=True)
class ReplySoFar:
    """What `stop_when` gets: all of a stream's pieces up to now, without what speculation could change."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    reasoning: str
    tool_calls: list[dict[str, Any]]


Event: TypeAlias = Piece | Reply | BaseException  # a request gives pieces, and last one of the others
