"""The calls that one marker opens. Each is reported as the model wrote it, or not at all."""

from collections.abc import Mapping
from typing import Any

from forerun.text.parsing.call_syntax import PARAMETER_TAGS
from forerun.text.parsing.parameter_tags import CLOSE, OPEN
from forerun.text.parsing.reply_parts import ReplyParts
from forerun.text.parsing.response_format import ResponseFormat
from forerun.text.parsing.schema_choices import Schema
from forerun.text.parsing.streamed_calls import TAIL, Arguments, goes_on

# Each marker that may end the calls costs a parse of them. Later markers count as part of a value.
_MAX_PARSES = 32
_MAX_MARKUP = 1024  # characters before a call's arguments, or in its closing marker, that each token rescans


class CallReader:
    """Its methods take all the text `seen` so far, and places in that."""

    def __init__(
        self, form: ResponseFormat, tools: Mapping[str, Schema], parts: ReplyParts, opened: Any, *, mend: bool
    ) -> None:
        """`opened` is the marker's match. With `mend`, missing closing tags are supplied."""
        self.opened = opened
        self.place: int = opened.end()  # how far the streamed calls reach
        self._syntax, self._close, self._tools = form.syntax, form.regions["calls"].close, tools
        self._parts, self._mend = parts, mend
        self._head = form.syntax.head(first=True)
        self._arguments: Arguments | None = None  # of the last streamed call
        self._muted = False  # the last streamed call ended in the prompt, so it is not reported
        self._parses = 0
        self._examined = self.place

    @property
    def is_streaming(self) -> bool:
        return self._arguments is not None and not self._arguments.over

    def is_only_mentioned(self, seen: str) -> bool:
        """Whether no call can follow the marker."""
        start = self.opened.end()
        return self._syntax.parser == "json" and seen[start : start + 64].lstrip()[:1] not in "{["

    def next_head(self, seen: str, limit: int) -> Any:
        """The match up to the arguments of a call that can be streamed."""
        return self._head and self._head.match(seen, self.place, min(limit, self.place + _MAX_MARKUP))

    def announce(self, seen: str, head: Any) -> None:
        (prompted := Arguments()).take(seen[head.end() : self._parts.prompted])
        self._arguments, self.place, self._muted = Arguments(), head.end(), prompted.over
        self._head = self._syntax.head(first=False)
        if not self._muted:
            self._parts.add_call((self.opened.groupdict() | head.groupdict()).get("name", "").strip())

    def stream(self, seen: str, *, final: bool) -> None:
        if self._arguments is not None:
            text, length = self._arguments.take(seen[self.place :])
            self._parts.add_arguments("" if self._muted else text)
            self.place += length
            if (final or self._arguments.over) and self._arguments.depth and not self._muted:
                self._parts.unfinished = True

    def read(self, seen: str, marker: Any, *, closes: bool, cut: bool) -> int | None:
        """Reports the calls before the `marker`, or with none before the reply's end, and gives their end."""
        stop = marker.start() if marker else len(seen)
        end: int = marker.end() if closes else stop
        self._parses += 1
        if self._arguments:
            self._end_streamed(seen, stop, cut=cut)
            return end
        if marker and self._parses > _MAX_PARSES:
            return None
        if self._syntax.parser == PARAMETER_TAGS:
            return self._read_tags(seen, stop, cut=cut)
        captures = self.opened.groupdict() | (marker.groupdict() if closes else {})
        if cut and not self._syntax.delimited:
            return None
        calls = self._syntax.calls(seen[self.opened.end() : stop], captures, self._tools)
        return end if self._report(calls, end) else None

    def may_go_on(self, seen: str, stop: int) -> bool:
        """Whether a marker at `stop`, before which there is no call, may stand in a value."""
        return self._parses > _MAX_PARSES or self._syntax.may_go_on(seen[self.opened.end() : stop])

    def tentative_until(self, seen: str, stop: int) -> int | None:
        """For a marker in the thinking: where the thinking goes on after it or its call, if it does."""
        start = self.opened.end()
        if self.is_only_mentioned(seen):
            return int(start)
        for closed in self._closes(seen, self._examined, stop) if self._parses < _MAX_PARSES else ():
            # Anything but a word may be more markup, or the rest of a value that quotes the marker.
            following = seen[closed.end() : min(stop, closed.end() + 64)].lstrip()[:1]
            if following.isalpha() and self._parses < _MAX_PARSES:
                self._examined, self._parses = closed.end(), self._parses + 1
                if self._syntax.calls(seen[start : closed.start()], self.opened.groupdict(), self._tools):
                    return int(closed.end())
            else:
                self._examined = closed.start()
        self._examined = max(self._examined, stop - _MAX_MARKUP)
        return None

    def _closes(self, seen: str, start: int, stop: int) -> list[Any]:
        found = self._close.pattern.finditer(seen, start, stop) if self._close else ()
        return [each for each in found if each[0]]

    def _read_tags(self, seen: str, stop: int, *, cut: bool) -> int | None:
        """The call ends at its last closing marker, since a value may spell one."""
        closes = self._closes(seen, self.opened.end(), stop)
        last, end = closes[-1].span() if closes else (stop, stop)
        if not (closes or (self._mend and not cut)) or any(tag in seen[end:stop] for tag in (OPEN, CLOSE)):
            return None
        body, mend = seen[self.opened.end() : last], self._mend and bool(closes)
        calls = self._syntax.calls(body, self.opened.groupdict(), self._tools, mend=mend)
        return end if self._report(calls, end) else None

    def _end_streamed(self, seen: str, stop: int, *, cut: bool) -> None:
        """What follows the arguments is markup, more calls, more of the arguments, or text."""
        parts, keyed = self._parts, bool(self._syntax.keys)
        tail = TAIL.match(seen, self.place, stop, partial=cut) if keyed else None
        parts.unfinished |= bool(tail and tail.partial)
        rest = seen[tail.end() if tail else self.place : stop]
        more, extra = rest.lstrip(",; \n"), rest.lstrip("}]; \n\t\r")
        if not extra:
            return
        if more.startswith("{") and keyed and tail:
            body = "[" * self._syntax.each + more
            if parts.is_full or self._report(self._syntax.calls(body, {}, {}), stop):
                return
        elif not self._muted and ((keyed and not tail) or goes_on(extra)):
            # The rest joins the arguments, so that no client takes them for valid JSON.
            parts.add_arguments(seen[self.place : stop].rstrip())
            return
        if not parts.is_full:
            parts.unfinished |= cut and more[:1] in "{"
            parts.write("text", seen, stop - len(rest.lstrip("}];")), stop)

    def _report(self, calls: list[tuple[str, str]], end: int) -> bool:
        """Reports complete calls, unless they `end` within the prompt. Tells whether there were any."""
        for name, arguments in calls if end > self._parts.prompted else ():
            if not self._parts.is_full:
                self._parts.add_call(name)
                self._parts.add_arguments(arguments)
        return bool(calls)
