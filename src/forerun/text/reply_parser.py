"""A reply's text, split as it arrives into thinking, the answer and tool calls."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.text.response_format import Marker, ResponseFormat

_JSON_STARTS = ("{", '"', "[{", '["')


@dataclass
class Split:
    """A reply, or what one step adds to it. Calls are then OpenAI's deltas."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class _Braces:
    """Finds where a JSON object ends, or where the model leaves it for a tag."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = self._escaped = False

    def end(self, text: str) -> int | None:
        for place, letter in enumerate(text):
            if self._quoted:
                self._quoted = self._escaped or letter != '"'
                self._escaped = letter == "\\" and not self._escaped
            elif letter == "<":
                return place
            else:
                self._quoted = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if not self._depth:
                    return place + 1
        return None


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
    ) -> None:
        """`tools` maps names to parameters. The answer that `is_json` may quote a marker in a string."""
        self.whole = Split()
        self.inside: str | None = None  # the kind of region that a marker has opened
        self.marked = False
        self.finished = False  # by the `one_call`
        self._tools: Mapping[str, Mapping[str, Any]] = {}
        self._form, self._key = form, key
        self._one_call, self._is_json = one_call or form.single, is_json
        self._outside = next((kind for kind, each in form.regions.items() if each.open is None), None)
        self._first_head, self._later_head = (form.syntax.head(first=first) for first in (True, False))
        self._seen, self._place = opening, 0
        self._opened: Any = None  # the match of the last marker that opened a region
        self._announced = 0  # the calls of this region that were streamed
        self._head_start = 0
        self._arguments: _Braces | None = None
        self._spaces = {"text": "", "reasoning": ""}  # held until more text follows
        self._step = Split()
        self._advance(final=False, settled=True)
        # What the prompt wrote is not part of the reply.
        self.whole, self._spaces = Split(), dict.fromkeys(self._spaces, "")
        self._tools = tools or {}
        if self._seen[self._place :].isspace():
            self._place = len(self._seen)

    @property
    def called(self) -> bool:
        """Whether there are calls, and none was cut off."""
        return bool(self.whole.tool_calls) and self._arguments is None

    def push(self, text: str, *, final: bool = False) -> Split:
        self._step = Split()
        self._seen += text
        self._advance(final=final, settled=final)
        if final and self.inside == "calls" and not self.finished:
            self._end_call(len(self._seen), len(self._seen), {})
        if final and not self.marked:
            for kind, spaces in self._spaces.items():
                self._emit(kind, spaces)
        return self._step

    def _advance(self, *, final: bool, settled: bool) -> None:
        """`settled` says that a marker at the text's end will not grow."""
        while not self.finished and self._pass_arguments():
            match, kind, safe = self._next_marker(final, settled)
            if self._announce(match.start() if match else len(self._seen)):
                continue
            self._write(self.inside or self._outside, self._seen[self._place : safe])
            self._place = safe
            if match is None:
                return
            if self.inside == "calls":
                self._end_call(match.start(), match.end(), match.groupdict())
            else:
                self.marked = True
            self._place, self.inside = match.end(), kind
            if kind is not None:
                self._opened, self._head_start = match, match.end()

    def _watched(self) -> list[tuple[Marker | None, str | None]]:
        """The markers that count now, each with the kind of region that it leads into."""
        regions, current = self._form.regions, self.inside or self._outside
        ahead = self._seen[self._place :].lstrip()
        if self._is_json and current == "text" and (self.whole.text or self._answers(ahead)):
            return []
        opens = {kind: region.open for kind, region in regions.items() if not self.inside}
        if self._announced:  # A model may start the next call without closing this one.
            opens["calls"] = regions["calls"].open
        if not self._tools:
            opens.pop("calls", None)
        # Without a template's word for it, a later <think> is only talk about thinking.
        think = self._form.think
        if self._form.anchor is None and (self.whole.text or not think.startswith(ahead[: len(think)])):
            opens.pop("reasoning", None)
        close = regions[current].close if current else None
        return [*((marker, kind) for kind, marker in opens.items()), (close, None)]

    def _answers(self, ahead: str) -> bool:
        """Whether JSON starts here that cannot be a call."""
        marker = self._form.regions["calls"].open if self._tools else None
        return ahead.startswith(_JSON_STARTS) and not (marker and marker.pattern.match(ahead, partial=True))

    def _next_marker(self, final: bool, settled: bool) -> tuple[Any, str | None, int]:
        """The first marker if it is certain, its kind, and how far the text is free of markers."""
        found = []
        for marker, kind in self._watched():
            if marker and (match := marker.pattern.search(self._seen, self._place, partial=not final)):
                # An empty marker may only open the reply, or the parser could stand still.
                if not match[0] and (match.partial or kind is None or self._opened):
                    continue
                growing = not settled and marker.may_grow(match)
                found.append((match.start(), not (match.partial or growing), -match.end(), match, kind))
        if not found:
            return None, None, len(self._seen)
        start, certain, _, match, kind = min(found, key=lambda each: each[:3])
        return match if certain else None, kind, start

    def _write(self, kind: str | None, text: str) -> None:
        if kind not in self._spaces:
            return
        text, self._spaces[kind] = self._spaces[kind] + text, ""
        started = bool(getattr(self.whole, kind))
        if (self.marked or self._is_json) and not started:
            text = text.lstrip()
        if self.marked or self._tools or not started:
            text, self._spaces[kind] = text.rstrip(), text[len(text.rstrip()) :]
        self._emit(kind, text)

    def _emit(self, kind: str, text: str) -> None:
        for split in (self._step, self.whole):
            setattr(split, kind, getattr(split, kind) + text)

    def _announce(self, limit: int) -> bool:
        """Start to stream a call whose name has come."""
        pattern = self._later_head if self._announced else self._first_head
        if self.inside != "calls" or not (
            head := pattern and pattern.match(self._seen, self._head_start, limit)
        ):
            return False
        if self._one_call and self._announced:
            self.finished = True
        else:
            self._add_call((self._opened.groupdict() | head.groupdict()).get("name", ""))
            self._announced, self._arguments, self._place = self._announced + 1, _Braces(), head.end()
        return True

    def _pass_arguments(self) -> bool:
        """False while a streamed call's arguments go on."""
        if self._arguments is not None:
            end = self._arguments.end(text := self._seen[self._place :])
            self._add_arguments(text[:end])
            self._place += len(text[:end])
            if end is not None:
                self._arguments, self._head_start = None, self._place
        return self._arguments is None

    def _end_call(self, stop: int, end: int, captures: Mapping[str, str]) -> None:
        if not self._announced or self._form.syntax.each:
            body = self._seen[self._opened.end() : stop]
            calls = self._form.syntax.calls(body, {**self._opened.groupdict(), **captures}, self._tools)
            for name, arguments in calls[self._announced : 1 if self._one_call else None]:
                self._add_call(name)
                self._add_arguments(arguments)
            if not calls and not self._announced:
                self._write("text", self._seen[self._opened.start() : end])
        self._announced = 0
        self.finished = self._one_call and bool(self.whole.tool_calls)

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
