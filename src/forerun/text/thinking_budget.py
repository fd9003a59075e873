"""The bound on a reply's thinking, as a pure function of the reply's tokens.

It finds the thinking where `ReplyParser` does, which cannot roll back and so cannot follow draft tokens.
It stops looking once a tool call opens, since a marker in an argument must stay as the model wrote it.
"""

import codecs
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Self

from forerun.text.parsing import harmony
from forerun.text.parsing.response_format import Marker, ResponseFormat
from forerun.text.tokenizer.detokenizer import bytes_in_text, continuation_tokens
from forerun.text.tokenizer.pieces import encode_pieces
from forerun.text.tokenizer.tokenizer import Tokenizer

_LONGEST_MARKER = 256


@dataclass(frozen=True)
class ThinkingMarkers:
    """One model's."""

    open: Marker
    close: Marker
    closing: str
    line_break: Sequence[int]  # its token, if there is one
    steps: Mapping[bytes, int]  # the next token of `closing` after each of its prefixes, the shortest first
    openers: Sequence[int]  # the token that serves only to open the thinking, if there is one
    before_openers: str  # the text after which it does so
    token_bytes: Callable[[int], bytes]
    continuations: Callable[[], Sequence[int]]  # the tokens that only go on with a character

    @classmethod
    def of(cls, tokenizer: Tokenizer, form: ResponseFormat, unusable: Callable[[int], bool]) -> Self | None:
        """None unless markers enclose the thinking, and usable tokens spell the closing one."""
        region = form.regions.get("reasoning")
        if not region or not region.open or not region.close or region.open.pattern.fullmatch(""):
            return None
        closing, data = region.close.spelled() or "", bytes_in_text(tokenizer)
        tokens = encode_pieces(tokenizer, [closing])
        *prefixes, whole = accumulate(map(data, tokens), initial=b"")
        if not closing or whole != closing.encode() or any(map(unusable, tokens)):
            return None
        others = [marker.pattern for marker in form.openers("text", "calls")]
        openers = [
            token
            for text, token in tokenizer.added_tokens.items()
            if form.think.startswith(text)
            and not unusable(token)
            and not any(other.match(text, partial=True) for other in others)
        ]
        line_break = [token for token in encode_pieces(tokenizer, ["\n"]) if data(token) == b"\n"]
        before = ""
        if form.is_harmony:  # whose messages end in mid-line, and whose headers all start alike
            line_break, before, openers = [], harmony.CHANNEL, encode_pieces(tokenizer, ["analysis"])[:1]
        steps = dict(zip(prefixes, tokens, strict=True))
        continuations = cache(partial(continuation_tokens, tokenizer))
        return cls(
            region.open, region.close, closing, line_break, steps, openers, before, data, continuations
        )


@dataclass(frozen=True)
class _State:
    inside: bool = False
    over: bool = False  # no thinking can open any more
    held: str = ""  # the text's end, if a marker may start there
    pending: bytes = b""  # of an unfinished character
    starts_line: bool = False
    spent: int = 0
    cut: int | None = None  # the reply's length when the budget first closed the thinking


class ThinkingBudget:
    """One request's. `reply` is any tokens after the prompt, drafted ones too."""

    def __init__(
        self,
        markers: ThinkingMarkers,
        limit: int,
        opening: str,
        hidden: Set[int],
        until: Sequence[Marker] | None,
    ) -> None:
        """The prompt has written `opening`, and `hidden` tokens have no text.

        The thinking may open until one of the markers `until` comes, or without them until any text does.
        """
        self._markers, self._limit, self._hidden, self._until = markers, limit, hidden, until
        # The last reply that was asked about, and the state after each of its prefixes.
        self._tokens: list[int] = []
        self._states = [self._read(_State(), opening)]

    def forced(self, reply: Sequence[int]) -> Sequence[int]:
        state, markers = self._state(reply), self._markers
        if not self._is_due(state):
            return ()
        written = state.held.encode() + state.pending
        prefix = next(prefix for prefix in reversed([*markers.steps]) if written.endswith(prefix))
        if state.pending and not prefix:
            data, tokens = markers.token_bytes, markers.continuations()
            if fitting := [token for token in tokens if _goes_on(state.pending + data(token))]:
                return fitting
        # Models end their thinking on a line of its own. In mid-line, SmolLM3 takes the marker for no end.
        if markers.line_break and not prefix and not state.starts_line:
            return markers.line_break
        return [markers.steps[prefix]]

    def banned(self, reply: Sequence[int]) -> Sequence[int]:
        """A thinking that opens again in other tokens is closed at once."""
        state = self._state(reply)
        may_reopen = state.cut is not None and not state.over
        return (
            self._markers.openers if may_reopen and state.held.endswith(self._markers.before_openers) else ()
        )

    def after_cut(self, reply: Sequence[int]) -> Sequence[int] | None:
        """The tokens after the marker that it has forced, and so none while it forces. None before that."""
        state = self._state(reply)
        if state.cut is not None:
            return reply[state.cut :]
        return () if self._is_due(state) else None

    def _is_due(self, state: _State) -> bool:
        return state.inside and state.spent >= self._limit

    def _state(self, reply: Sequence[int]) -> _State:
        tokens, states = self._tokens, self._states
        shared, back = min(len(tokens), len(reply)), 1
        while tokens[:shared] != list(reply[:shared]):
            shared, back = max(0, shared - back), 2 * back
        del tokens[shared:], states[shared + 1 :]
        while len(tokens) < len(reply) and not states[-1].over:
            tokens.append(reply[len(tokens)])
            states.append(self._after(states[-1], tokens))
        return states[-1]

    def _after(self, before: _State, reply: Sequence[int]) -> _State:
        data = before.pending + (b"" if reply[-1] in self._hidden else self._markers.token_bytes(reply[-1]))
        text, size = codecs.utf_8_decode(data, "replace", False)
        state = replace(before, pending=data[size:], spent=before.spent + before.inside)
        state = self._read(state, before.held + text)
        closed = self._is_due(before) and not state.inside and state.cut is None
        return replace(state, cut=len(reply)) if closed else state

    def _read(self, state: _State, text: str) -> _State:
        inside, place, own = state.inside, 0, self._markers
        while True:
            watched = [own.close] if inside else [own.open, *(self._until or ())]
            matches = [(each, each.pattern.search(text, place, partial=True)) for each in watched]
            found = [(match.start(), match.partial, match.end(), each) for each, match in matches if match]
            start, partial, end, marker = min(
                found, key=lambda it: it[:2], default=(len(text), True, 0, None)
            )
            has_answered = not inside and self._until is None and text[place:start].strip()
            if has_answered or (not partial and marker is not watched[0]):
                return replace(state, inside=False, over=True)
            if partial:
                starts_line = text.endswith("\n") and not state.pending
                held = text[start:][-_LONGEST_MARKER:]
                return replace(state, inside=inside, held=held, starts_line=starts_line)
            inside, place = not inside, max(end, place + 1)


def _goes_on(data: bytes) -> bool:
    """Whether the bytes are a character, or the start of one."""
    text, size = codecs.utf_8_decode(data, "replace", False)
    # The decoder also waits after the start of a surrogate, which is no character.
    return "\ufffd" not in text and not b"\xed\xa0" <= data[size:] < b"\xee"
