"""A reply's text, split as it arrives into thinking, the answer and tool calls.

A call is reported as the model wrote it. What cannot be read as one in just one way stays text.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

from forerun.text.call_syntax import PARAMETER_TAGS
from forerun.text.exact_json import is_object
from forerun.text.parameter_tags import CLOSE, OPEN
from forerun.text.prose import Prose
from forerun.text.response_format import TAG, Marker, ResponseFormat
from forerun.text.stop_strings import StopStrings
from forerun.text.streamed_calls import TAIL, Arguments, goes_on

_JSON_STARTS = ("{", '"', "[{", '["')
_MAX_DRAFTS = 16  # each place where the calls at a thought's end may start costs a reading of them


@dataclass
class Split:
    """A reply, or what one step adds to it. Calls are then OpenAI's deltas."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyParser:
    """Text with no marker comes out unchanged. Once there is one, whitespace at the ends is dropped."""

    def __init__(
        self,
        form: ResponseFormat,
        opening: str = "",
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        key: int = 0,
        one_call: bool = False,
        is_json: bool = False,
        stops: StopStrings | None = None,
    ) -> None:
        """`tools` maps names to parameters. The answer that `is_json` may quote a marker in a string.

        Of the `opening`, which the prompt has written, only a call that is still open is part of the reply.
        """
        self.whole = Split()
        self.inside: str | None = None  # the kind of region that a marker has opened
        self.marked = False
        self.unfinished = False  # a call was broken off
        self.stops = stops or StopStrings()  # the answer's
        self._form, self._syntax, self._tools, self._key = form, form.syntax, tools or {}, key
        self._one_call, self._is_json = one_call or form.single, is_json
        self._outside = next((kind for kind, each in form.regions.items() if each.open is None), None)
        self._prose = {"text": Prose(self.stops), "reasoning": Prose(StopStrings())}
        self._first_head, self._later_head = (form.syntax.head(first=first) for first in (True, False))
        self._seen, self._place, self._prompted = opening, 0, len(opening)
        self._opened: Any = None  # the match of the last marker that opened a region
        self._arguments: Arguments | None = None  # of this region's last streamed call
        self._after_arguments = 0  # or after the marker, before the first
        self._muted = False  # those arguments ended in the prompt
        self._draft: int | None = None  # the start of calls in the thinking, held since they may end it
        self._enough = self._cut = self._mend = self._unread = self._flushed = False
        self._step = Split()
        self._advance(final=False, settled=True)
        if self._seen[self._place :].isspace():
            self._place = len(self._seen)

    @property
    def finished(self) -> bool:
        """By the `one_call`, or by a stop string."""
        return self._enough or self.stops.matched

    @property
    def has_answered(self) -> bool:
        return self._prose["text"].started

    @property
    def in_call(self) -> bool:
        return self.inside == "calls" or self._draft is not None

    @property
    def called(self) -> bool:
        """Whether there are calls, and a client can read them all."""
        calls = self.whole.tool_calls
        return bool(calls) and all(is_object(call["function"]["arguments"]) for call in calls)

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> Split:
        """The `final` text is `cut` unless the model itself ended the reply."""
        self._seen += text
        self._cut = final and cut
        if self._cut:
            self._advance(final=False, settled=False)
            self.unfinished |= self._opens_a_call()
        self._advance(final=final, settled=final)
        if (final or self.finished) and not self._flushed:
            for kind, prose in self._prose.items():
                self._emit(kind, prose.finish(trim_end=self.marked))
            self._flushed = True
        step, self._step = self._step, Split()
        return step

    def _advance(self, *, final: bool, settled: bool) -> None:
        """`settled` says that a marker at the text's end will not grow, unless it opens a call."""
        while not self.finished and self._pass_arguments(final):
            match, kind, safe = self._next_marker(final, settled)
            if self.inside == "calls":
                if self._announce(match.start() if match else len(self._seen)) or self._is_only_talk():
                    continue
                self._place = safe
                if not match and not final:
                    return
                self._leave_calls(match, closed=bool(match) and kind is None)
            elif self.inside == "reasoning" and (kind == "calls" or self._draft is not None):
                if not self._follow_draft(match, kind, safe, final):
                    return
            else:
                self._write(self.inside or self._outside, self._place, safe)
                self._place = safe
                if not match or self.finished:
                    return
                self.marked |= kind != "calls"
                self._place, self.inside = match.end(), kind
                if kind is not None:
                    self._opened, self._after_arguments = match, match.end()

    def _watched(self) -> list[tuple[Marker | None, str | None]]:
        """The markers that count now, each with the kind of region that it leads into."""
        regions, current = self._form.regions, self.inside or self._outside
        ahead, answered = self._seen[self._place :].lstrip(), self.has_answered
        if self._is_json and current == "text" and (answered or self._answers(ahead)):
            return []
        opens = {kind: region.open for kind, region in regions.items() if not self.inside}
        close = regions[current].close if current else None
        tags = self._syntax.parser == PARAMETER_TAGS
        # A model may start a call without closing its thinking, or the call before.
        if self._tools and self.inside == "reasoning" and self._draft is None:
            opens["calls"] = regions["calls"].open
        if self.inside == "calls" and (tags or self._syntax.delimited):
            opens["calls"], close = regions["calls"].open, None if tags else close
        if not self._tools:
            opens.pop("calls", None)
        # Without a template's word for it, a later <think> is only talk about thinking.
        think = self._form.think
        if self._form.anchor is None and (answered or not think.startswith(ahead[: len(think)])):
            opens.pop("reasoning", None)
        return [*((marker, kind) for kind, marker in opens.items()), (close, None)]

    def _answers(self, ahead: str) -> bool:
        """Whether JSON starts here that cannot be a call."""
        return ahead.startswith(_JSON_STARTS) and not (
            self._tools and self._opener.match(ahead, partial=True)
        )

    @property
    def _opener(self) -> Any:
        marker = self._form.regions["calls"].open
        return marker and marker.pattern

    def _next_marker(self, final: bool, settled: bool) -> tuple[Any, str | None, int]:
        """The first marker if it is certain, its kind, and how far the text is free of markers."""
        found = []
        for marker, kind in self._watched():
            if marker and (match := marker.pattern.search(self._seen, self._place, partial=not final)):
                # An empty marker may only open the reply, or the parser could stand still.
                if not match[0] and (match.partial or kind is None or self._opened):
                    continue
                growing = (not settled or (kind == "calls" and not final)) and marker.may_grow(match)
                found.append((match.start(), not (match.partial or growing), -match.end(), match, kind))
        if not found:
            return None, None, len(self._seen)
        start, certain, _, match, kind = min(found, key=lambda each: each[:3])
        return (match, kind, start) if certain else (None, None, start)

    def _opens_a_call(self) -> bool:
        """Whether the text ends in a call's marker, after that marker's first tag."""
        if self.finished or not self._tools or self.inside == "reasoning":
            return False
        match = self._opener.search(self._seen, self._place, partial=True)
        return bool(match and match.partial and TAG.search(match[0]))

    def _write(self, kind: str | None, start: int, end: int) -> None:
        if kind in self._prose:
            prose, new = self._prose[kind], min(max(start, self._prompted), end)
            prose.skip(self._seen[start:new])
            trims = {"trim_start": self.marked or self._is_json, "trim_end": self.marked or bool(self._tools)}
            self._emit(kind, prose.push(self._seen[new:end], **trims))

    def _emit(self, kind: str, text: str) -> None:
        for split in (self._step, self.whole):
            setattr(split, kind, getattr(split, kind) + text)

    def _follow_draft(self, match: Any, kind: str | None, safe: int, final: bool) -> bool:
        """Calls in the thinking count only if the model ends the reply with them. False waits for text."""
        if self._draft is None:
            self._write("reasoning", self._place, safe)
            self._draft, self._opened, self._place = safe, match, match.end()
            return True
        self._place, end = safe, self._thinks_on(self._opened.end(), safe)
        if end is None and not match and not final:
            return False
        if end is None and not match and not self._cut:
            starts = (each.start() for each in self._opener.finditer(self._seen, self._draft))
            end = next((at for at in islice(starts, _MAX_DRAFTS) if self._are_only_calls(at)), None)
            self.inside = "reasoning" if end is None else None
        self._place = safe if end is None else end
        self._write("reasoning", self._draft, self._place)
        self._draft = None
        return True

    def _thinks_on(self, start: int, stop: int) -> int | None:
        """Where the thinking goes on after the marker that ends at `start`, or after its calls."""
        if self._lacks_json(start):
            return start
        close = self._form.regions["calls"].close
        for closed in close.pattern.finditer(self._seen, start, stop) if close else ():
            # Markup may follow, or more of a value that quotes the marker.
            rest = self._seen[closed.end() : stop].lstrip()
            body = self._seen[start : closed.start()]
            if rest[:1].isalpha() and self._syntax.calls(body, self._opened.groupdict(), self._tools):
                return int(closed.end())
        return None

    def _trial(self, start: int) -> Self:
        """A reading of the reply's end by itself, with slips mended."""
        trial = type(self)(self._form, "", self._tools)
        trial._mend = True
        trial.push(self._seen[start:], final=True)
        return trial

    def _are_only_calls(self, start: int) -> bool:
        trial = self._trial(start)
        return trial.called and not trial.whole.text

    def _lacks_json(self, start: int) -> bool:
        return self._syntax.parser == "json" and self._seen[start : start + 64].lstrip()[:1] not in "{["

    def _is_only_talk(self) -> bool:
        """A marker that no call follows is text."""
        if talk := self._lacks_json(self._opened.end()):
            self._give_up(self._opened.end())
        return talk

    def _give_up(self, end: int) -> None:
        self._write("text", self._opened.start(), end)
        self._place, self.inside, self._unread = end, None, True

    def _announce(self, limit: int) -> bool:
        """Start to stream a call whose name has come."""
        pattern = self._later_head if self._arguments else self._first_head
        if not (head := pattern and pattern.match(self._seen, self._after_arguments, limit)):
            return False
        if self._one_call and self.whole.tool_calls:
            self._enough = True
            return True
        (prompted := Arguments()).take(self._seen[head.end() : self._prompted])
        self._arguments, self._place, self._muted = Arguments(), head.end(), prompted.over
        if not self._muted:
            self._add_call((self._opened.groupdict() | head.groupdict()).get("name", "").strip())
        return True

    def _pass_arguments(self, final: bool) -> bool:
        """False while a streamed call's arguments go on."""
        if self._arguments is None or self._arguments.over:
            return True
        text, length = self._arguments.take(self._seen[self._place :])
        self._add_arguments("" if self._muted else text)
        self._after_arguments = self._place = self._place + length
        if final or self._arguments.over:
            self.unfinished |= self._arguments.depth > 0 and not self._muted
        return self._arguments.over

    def _leave_calls(self, match: Any, *, closed: bool) -> None:
        """At the closing marker, the next opening one, or with no `match` at the reply's end."""
        stop = match.start() if match else len(self._seen)
        end = match.end() if closed else stop
        if self._arguments:
            self._end_streamed(stop, cut=self._cut and not match)
        elif self._syntax.parser == PARAMETER_TAGS:
            if not (end := self._read_tags(stop, cut=self._cut and not match)):
                return self._pass_over(match)
        else:
            captures = self._opened.groupdict() | (match.groupdict() if closed else {})
            body = self._seen[self._opened.end() : stop]
            whole = match or not self._cut or self._syntax.delimited
            if not self._report(self._syntax.calls(body, captures, self._tools) if whole else [], end):
                return (
                    self._give_up(end)
                    if match and not self._syntax.may_go_on(body)
                    else self._pass_over(match)
                )
        self._place, self.inside, self._arguments = end, None, None
        self._prose["text"].after_marker = True
        self._enough = self._one_call and bool(self.whole.tool_calls)
        return None

    def _pass_over(self, match: Any) -> None:
        """The marker may stand in a value. At the reply's end, the calls are mended all, or are text."""
        start = self._opened.start()
        if match:
            self._place = max(match.end(), self._place + 1)
        elif self._cut or self._mend or self._trial(start)._unread:
            self.unfinished |= self._cut
            self._give_up(len(self._seen))
        else:
            self._mend, self._place, self.inside = True, start, None

    def _read_tags(self, stop: int, *, cut: bool) -> int | None:
        """Gives the call's end. That is its last closing marker, since a value may spell one."""
        start, close = self._opened.end(), self._form.regions["calls"].close
        closes = (
            [each for each in close.pattern.finditer(self._seen, start, stop) if each[0]] if close else []
        )
        last, end = closes[-1].span() if closes else (stop, stop)
        if not (closes or (self._mend and not cut)) or any(
            tag in self._seen[end:stop] for tag in (OPEN, CLOSE)
        ):
            return None
        body, mend = self._seen[start:last], self._mend and bool(closes)
        calls = self._syntax.calls(body, self._opened.groupdict(), self._tools, mend=mend)
        return end if self._report(calls, end) else None

    def _end_streamed(self, stop: int, *, cut: bool) -> None:
        """What follows the arguments is markup, more calls, more of the arguments, or text."""
        start, keys = self._after_arguments, self._syntax.keys
        tail = TAIL.match(self._seen, start, stop, partial=cut) if keys else None
        self.unfinished |= bool(tail and tail.partial)
        rest = self._seen[tail.end() if tail else start : stop]
        more = rest.lstrip(",; \n")
        calls = self._syntax.calls("[" * self._syntax.each + more, {}, {}) if keys and more[:1] == "{" else []
        extra = rest.lstrip("}]; \n\t\r")
        if self._one_call and self.whole.tool_calls and more[:1] == "{":
            return
        if self._report(calls, stop) or not extra:
            return
        if not self._muted and ((keys and not tail) or goes_on(extra)):
            self._add_arguments(self._seen[start:stop].rstrip())  # so that they are plainly no JSON
        elif not (self._one_call and self.whole.tool_calls):
            self.unfinished |= cut and more[:1] in "{"
            self._write("text", stop - len(rest.lstrip("}];")), stop)

    def _report(self, calls: list[tuple[str, str]], end: int) -> bool:
        """Calls that arrive whole, and that reach to `end`."""
        for name, arguments in calls if end > self._prompted else ():
            if not (self._one_call and self.whole.tool_calls):
                self._add_call(name)
                self._add_arguments(arguments)
        return bool(calls)

    def _add_call(self, name: str) -> None:
        self.marked, index = True, len(self.whole.tool_calls)
        digest = hashlib.blake2b(f"{self._key} {index}".encode(), digest_size=12).hexdigest()
        for split, more in ((self.whole, {}), (self._step, {"index": index})):
            function = {"name": name, "arguments": ""}
            split.tool_calls.append(
                {**more, "id": f"call_{digest}", "type": "function", "function": function}
            )

    def _add_arguments(self, text: str) -> None:
        if text:
            index = len(self.whole.tool_calls) - 1
            if not self._step.tool_calls:
                self._step.tool_calls.append({"index": index, "function": {"arguments": ""}})
            for split in (self._step, self.whole):
                split.tool_calls[-1]["function"]["arguments"] += text
