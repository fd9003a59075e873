"""A reply's text, split at its markers into thinking, the answer and tool calls, as it arrives."""

from itertools import islice
from typing import Any, Self

from forerun.text.parsing.call_reader import CallReader
from forerun.text.parsing.call_syntax import PARAMETER_TAGS
from forerun.text.parsing.reply_parts import ReplyParts, Split
from forerun.text.parsing.response_format import TAG, Marker, ResponseFormat

_JSON_STARTS = ("{", '"', "[{", '["')
_MAX_TRIALS = 8  # Each possible start of the calls that end the thinking costs a parse of them.
# A text that may still become a marker is scanned from its start. Past this length, that waits until the
# text has doubled, so that the total work stays linear.
_LONGEST_MARKER = 1024


class ReplyParser:
    """Parses one reply. Markup that is ambiguous, or no valid call, stays text."""

    def __init__(self, form: ResponseFormat, parts: ReplyParts, opening: str = "") -> None:
        """Of the `opening`, which the prompt has written, only a call that is still open is in the reply."""
        self.parts, self.stops, tools = parts, parts.stops, parts.tools
        parts.prompted, parts.one_call = len(opening), parts.one_call or form.single
        self.inside: str | None = None  # the kind of region that a marker has opened
        self._form, self._tools, self._is_json = form, tools, parts.is_json
        self._outside = next((kind for kind, each in form.regions.items() if each.open is None), None)
        self._opener: Any = (marker := form.regions["calls"].open if tools else None) and marker.pattern
        self._seen, self._place, self._next_scan = opening, 0, 0
        # In the thinking, a call is tentative. Its text is held back, since the reply may end with it.
        self._calls: CallReader | None = None
        self._any_opened = self._has_last_call = self._cut = self._mend = self._gave_up = False
        self._in_answer_tags = False
        self._advance(final=False, complete=True)
        if self._seen[self._place :].isspace():
            self._place = len(self._seen)

    @property
    def finished(self) -> bool:
        """Whether the reply must end: it has its only call, or a stop string has matched."""
        return self._has_last_call or self.stops.matched

    @property
    def in_call(self) -> bool:
        return self._calls is not None

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> Split:
        """What `text` adds. `cut` says that a limit or a stop ended the reply, and not the model."""
        # CPython extends a string in place if only a local variable refers to it.
        seen, self._seen = self._seen, ""
        seen += text
        self._seen = seen
        self._cut = final and cut
        if self._cut:
            self._advance(final=False, complete=False)
            self.parts.unfinished |= self._ends_in_an_opener()
        if final or len(seen) >= self._next_scan:
            self._advance(final=final, complete=final)
            held = len(seen) - self._place
            self._next_scan = len(seen) + held if held > _LONGEST_MARKER else 0
        return self.parts.take_step(last=final or self.finished)

    def _advance(self, *, final: bool, complete: bool) -> None:
        """`complete` says that a marker at the text's end will not grow, unless it opens a call."""
        going = True
        while going and not self.finished:
            if self._calls and self._calls.is_streaming:
                self._calls.stream(self._seen, final=final)
                self._place, going = self._calls.place, not self._calls.is_streaming
            elif self._calls is None:
                going = self._read_prose(*self._next_marker(final, complete))
            elif self.inside == "calls":
                going = self._read_calls(self._calls, *self._next_marker(final, complete), final)
            else:
                going = self._read_tentative(self._calls, *self._next_marker(final, complete), final)

    # These three take what `_next_marker` gives, and tell whether to go on without more text.

    def _read_prose(self, marker: Any, kind: str | None, safe: int) -> bool:
        self.parts.write(self.inside or self._outside, self._seen, self._place, safe)
        self._place = safe
        if not marker or self.finished:
            return False
        self._place, self._any_opened = marker.end(), self._any_opened or kind is not None
        if kind == "calls":
            self._calls = CallReader(self._form, self._tools, self.parts, marker, mend=self._mend)
            self.inside = self.inside or kind
        elif kind == "answer tags":
            self._in_answer_tags = True
        else:
            self.parts.marked, self.inside = True, kind
        return True

    def _read_calls(self, calls: CallReader, marker: Any, kind: str | None, safe: int, final: bool) -> bool:
        seen, closes = self._seen, bool(marker) and kind is None
        self._place = safe
        if head := calls.next_head(seen, marker.start() if marker else len(seen)):
            self._has_last_call = self.parts.is_full
            if not self._has_last_call:
                calls.announce(seen, head)
        elif calls.is_only_mentioned(seen):
            self._give_up(calls, calls.opened.end())
        elif not marker and not final:
            return False
        elif (end := calls.read(seen, marker, closes=closes, cut=self._cut and not marker)) is not None:
            self._leave(end)
            self._has_last_call = self.parts.is_full
        elif marker and calls.may_go_on(seen, safe):
            self._place = max(marker.end(), safe + 1)
        elif marker:
            self._give_up(calls, marker.end() if closes else safe)
        elif self._cut or self._mend or self._trial(calls.opened.start())._gave_up:
            self.parts.unfinished |= self._cut
            self._give_up(calls, len(seen))
        else:
            # A missing closing tag looks like quoted markup until the reply ends, so parse the calls again.
            self._mend = True
            self._leave(calls.opened.start())
        return True

    def _read_tentative(
        self, calls: CallReader, marker: Any, kind: str | None, safe: int, final: bool
    ) -> bool:
        """Calls in the thinking count only if the model ends the reply with them."""
        start, end, self._place = calls.opened.start(), calls.tentative_until(self._seen, safe), safe
        if end is None and not marker:
            if not final:
                return False
            starts = () if self._cut else islice(self._opener.finditer(self._seen, start), _MAX_TRIALS)
            end = next((each.start() for each in starts if self._trial(each.start())._has_only_calls()), None)
            self.inside = "reasoning" if end is None else None
        self._place, self._calls = safe if end is None else end, None
        self.parts.write("reasoning", self._seen, start, self._place)
        return True

    def _leave(self, place: int) -> None:
        self._place, self.inside, self._calls = place, None, None

    def _give_up(self, calls: CallReader, end: int) -> None:
        self.parts.write("text", self._seen, calls.opened.start(), end)
        self._gave_up = True
        self._leave(end)

    def _trial(self, start: int) -> Self:
        """A separate parse of the reply from `start`, with missing closing tags supplied."""
        trial = type(self)(self._form, ReplyParts(self._tools))
        trial._mend = True
        trial.push(self._seen[start:], final=True)
        return trial

    def _has_only_calls(self) -> bool:
        return self.parts.called and not self.parts.whole.text

    def _watched(self) -> list[tuple[Marker | None, str | None]]:
        """The markers that count now, each with the kind of region that it leads into."""
        regions, current, syntax = self._form.regions, self.inside or self._outside, self._form.syntax
        close = regions[current].close if current else None
        # A model may start a call without closing its thinking, or the call before.
        if self.inside == "reasoning" and self._tools and not self._calls:
            return [(regions["calls"].open, "calls"), (close, None)]
        if self.inside == "calls" and syntax.parser == PARAMETER_TAGS:
            return [(regions["calls"].open, "calls")]
        if self.inside:
            opener = regions["calls"].open if self.inside == "calls" and syntax.delimited else None
            return [(opener, "calls"), (close, None)] if not self._is_answer(current) else []
        if self._is_answer(current):
            return []
        opens = {kind: region.open for kind, region in regions.items() if self._tools or kind != "calls"}
        # Unless a response template says otherwise, <think> opens the thinking only at the start.
        if self._form.anchor is None and not self._may_start(self._form.think):
            opens.pop("reasoning", None)
        if (tags := self._form.answer_tags) and self._in_answer_tags:
            close = tags.close
        elif tags and tags.open and self.parts.marked and self._may_start(tags.open.literals[0]):
            opens["answer tags"] = tags.open
        return [*((marker, kind) for kind, marker in opens.items()), (close, None)]

    def _may_start(self, marker: str) -> bool:
        """Whether it may come next, before any of the answer."""
        if self.parts.has_answered:
            return False
        return marker.startswith(self._seen[self._place :].lstrip()[: len(marker)])

    def _is_answer(self, kind: str | None) -> bool:
        """Whether JSON has started that cannot be a call."""
        if not self._is_json or kind != "text":
            return False
        ahead = self._seen[self._place :].lstrip()
        may_call = self._opener and self._opener.match(ahead, partial=True)
        return self.parts.has_answered or (ahead.startswith(_JSON_STARTS) and not may_call)

    def _next_marker(self, final: bool, complete: bool) -> tuple[Any, str | None, int]:
        """The first marker if it is certain, its kind, and how far the text is free of markers."""
        found = []
        for marker, kind in self._watched():
            if marker and (match := marker.pattern.search(self._seen, self._place, partial=not final)):
                # An empty marker may only open the reply, or the parser would loop forever.
                if not match[0] and (match.partial or kind is None or self._any_opened):
                    continue
                growing = (not complete or (kind == "calls" and not final)) and marker.may_grow(match)
                found.append((match.start(), not (match.partial or growing), -match.end(), match, kind))
        if not found:
            return None, None, len(self._seen)
        start, certain, _, match, kind = min(found, key=lambda each: each[:3])
        return (match, kind, start) if certain else (None, None, start)

    def _ends_in_an_opener(self) -> bool:
        """Whether the text ends in a call's marker, after that marker's first tag."""
        if self.finished or not self._opener or self.inside == "reasoning":
            return False
        match = self._opener.search(self._seen, self._place, partial=True)
        return bool(match and match.partial and TAG.search(match[0]))
