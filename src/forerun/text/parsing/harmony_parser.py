"""A reply in the harmony format, split at its headers into thinking, the answer and tool calls."""

from typing import Any

import regex

from forerun.text.parsing.harmony import CHANNEL, END, FUNCTIONS, LONGEST_NAME, TURN_ENDS
from forerun.text.parsing.reply_parts import ReplyParts, Split
from forerun.text.parsing.response_format import ResponseFormat
from forerun.text.parsing.streamed_calls import Arguments

_WORDS = rf"[^<\n]{{0,{LONGEST_NAME + 64}}}"
# The recipient may follow the role or the channel. Of two channels, the last counts.
_HEADER = regex.compile(
    rf"\s{{0,4}}(?:(?:<\|start\|>|to=){_WORDS})?(?:<\|(?:channel|constrain)\|>{_WORDS}){{0,4}}"
    r"<\|message\|>"
)
_RECIPIENT = regex.compile(r"\bto=(?!(?:assistant|user)(?![^\s<]))([^\s<]+)")
_END = regex.compile(regex.escape(END))
# An answer may quote the marker, so there it counts only before another header.
_TEXT_END = regex.compile(rf"{_END.pattern}(?=<\|(?:start|channel)\|>)")
_CALL_END = regex.compile("|".join(map(regex.escape, (END, *TURN_ENDS))))


class HarmonyParser:
    """Parses one reply, as `ReplyParser` does. What is no header, or no call of a tool, stays text."""

    def __init__(self, form: ResponseFormat, parts: ReplyParts, opening: str = "") -> None:
        self.parts, self.stops = parts, parts.stops
        self.inside: str | None = None  # the kind of the message whose header has been read
        self._arguments, self._stray = Arguments(), list[str]()
        self._prompted = len(opening)  # how much of `_rest` the prompt has written
        self._rest = opening
        self._advance(final=False, cut=False)

    @property
    def finished(self) -> bool:
        return self.stops.matched or (self.parts.is_full and not self.in_call)

    @property
    def in_call(self) -> bool:
        return self.inside == "calls"

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> Split:
        """What `text` adds. `cut` says that a limit or a stop ended the reply, and not the model."""
        self._rest += text
        self._advance(final=final, cut=final and cut)
        return self.parts.take_step(last=final or self.finished)

    def _advance(self, *, final: bool, cut: bool) -> None:
        going = True
        while going and not self.finished:
            if self.inside is None:
                going = self._read_header(final, cut)
            else:
                going = self._read_call(final) if self.in_call else self._read_prose(self.inside, final)

    # These three tell whether to go on without more text.

    def _read_header(self, final: bool, cut: bool) -> bool:
        header = _HEADER.match(self._rest, partial=True)
        if header is None:
            return self._open("text")
        recipient = _RECIPIENT.search(header[0])
        is_call = bool(recipient and self.parts.tools)
        # Only its first character tells whether a call has JSON.
        first = self._rest[header.end() :].lstrip()[:1]
        if header.partial or (is_call and not first):
            if not final:
                return False
            if cut and (recipient or "<|" in self._rest):
                self.parts.unfinished |= is_call
                return False
        if header.partial or (recipient and not (is_call and first in ("{", ""))):
            return self._open("text")
        self.parts.marked = True
        self._take(header.end())
        if recipient:
            self.parts.add_call(recipient[1].removeprefix(FUNCTIONS))
            self.inside, self._arguments, self._rest = "calls", Arguments(), self._rest.lstrip() or "{}"
            return True
        channel = header[0].rpartition(CHANNEL)[2].lstrip()
        return self._open("reasoning" if channel.startswith("analysis") else "text")

    def _read_prose(self, kind: str, final: bool) -> bool:
        is_quoted = self.parts.is_json and kind == "text"
        end = None if is_quoted else (_TEXT_END if kind == "text" else _END).search(self._rest, partial=True)
        if final and end and end.partial:
            end = _END.fullmatch(self._rest, end.start())
        self.parts.prompted, stop = self._prompted, end.start() if end else len(self._rest)
        self.parts.write(kind, self._take(stop), 0, stop)
        return self._close(end)

    def _read_call(self, final: bool) -> bool:
        arguments = self._arguments
        if not arguments.over:
            text, length = arguments.take(self._rest)
            self.parts.add_arguments(text)
            self._take(length)
        self.parts.unfinished |= bool(arguments.depth) and (final or arguments.over)
        end = _CALL_END.search(self._rest, partial=not final)
        self._stray.append(self._take(end.start() if end else len(self._rest)))
        if (closed := self._close(end)) or final:
            # Whatever follows the object joins it, so that no client takes the arguments for valid JSON.
            self.parts.add_arguments("".join(self._stray).rstrip())
            self._stray = []
        return closed

    def _open(self, kind: str) -> bool:
        self.inside = kind
        self.parts.end_paragraph(kind)
        return True

    def _close(self, end: Any) -> bool:
        if end is None or end.partial:
            return False
        self._take(len(end[0]))
        self.inside = None
        return True

    def _take(self, length: int) -> str:
        taken, self._rest = self._rest[:length], self._rest[length:]
        self._prompted = max(self._prompted - length, 0)
        return taken
