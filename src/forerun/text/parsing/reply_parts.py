"""The thinking, the answer and the calls of a reply, as a whole and step by step."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from forerun.text.parsing.exact_json import is_object
from forerun.text.parsing.schema_choices import Schema
from forerun.text.parsing.stop_strings import StopStrings


@dataclass
class Split:
    """A reply, or what one step adds to it. Calls are then OpenAI's deltas."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class _Prose:
    """Whitespace beside a marker is markup, so it matches no stop string unless text follows it."""

    def __init__(self, stops: StopStrings) -> None:
        self.started = False
        self.after_marker = True
        self._stops = stops
        self._leading: list[str] = []  # whitespace that is held back, in pieces
        self._trailing: list[str] = []

    def skip(self, text: str) -> None:
        """Text that the prompt has written."""
        if text.strip():
            self.started, self.after_marker = True, False

    def push(self, text: str, *, trim_start: bool, trim_end: bool) -> str:
        if self.after_marker and not text.strip():
            self._leading.append(text)
            return ""
        text, self._leading = "".join([*self._leading, text]), []
        text = text.lstrip() if trim_start and not self.started else text
        self.started, self.after_marker = True, False
        text = self._stops.push(text, visible=True)
        trims = trim_end and not (self._stops.matched and self._stops.include)
        shown = text.rstrip() if trims else text
        if trims and not shown:
            self._trailing.append(text)
            return ""
        held, self._trailing = self._trailing, [text[len(shown) :]]
        return "".join([*held, shown])

    def finish(self, *, trim_end: bool) -> str:
        leading = "" if trim_end else self._stops.push("".join(self._leading), visible=True)
        text = "".join([*self._trailing, leading, self._stops.flush()])
        return text.rstrip() if trim_end else text


class ReplyParts:
    """Text with no marker comes out unchanged. Once there is one, whitespace at the ends is dropped."""

    def __init__(
        self,
        tools: Mapping[str, Schema] | None = None,
        *,
        key: int = 0,
        one_call: bool = False,
        is_json: bool = False,
        stops: StopStrings | None = None,
    ) -> None:
        """`tools` maps names to parameters. If `is_json`, markers within the answer are only text."""
        self.tools, self.one_call, self.is_json = tools or {}, one_call, is_json
        self.stops = stops or StopStrings()  # the answer's
        self.prompted = 0  # so many characters of the text that is parsed are the prompt's
        self.marked = False
        self.unfinished = False  # a call was broken off
        self._key = key
        self._prose = {"text": _Prose(self.stops), "reasoning": _Prose(StopStrings())}
        self._pieces: dict[str, list[str]] = {kind: [] for kind in self._prose}
        self._calls: list[tuple[str, list[str]]] = []  # each one's name, and the pieces of its arguments
        self._step = Split()
        self._ended = self._is_verbatim = False

    @property
    def whole(self) -> Split:
        calls = [self._call(index) for index in range(len(self._calls))]
        return Split("".join(self._pieces["text"]), "".join(self._pieces["reasoning"]), calls)

    @property
    def has_answered(self) -> bool:
        return self._prose["text"].started

    @property
    def is_full(self) -> bool:
        """Whether it takes no more calls."""
        return self.one_call and bool(self._calls)

    @property
    def called(self) -> bool:
        """Whether there are calls, and a client can read them all."""
        return bool(self._calls) and all(is_object("".join(pieces)) for _, pieces in self._calls)

    def write(self, kind: str | None, seen: str, start: int, end: int) -> None:
        if kind in self._prose:
            prose, new = self._prose[kind], min(max(start, self.prompted), end)
            prose.skip(seen[start:new])
            trim_start, trim_end = self.marked or self.is_json, self.marked or bool(self.tools)
            self._emit(kind, prose.push(seen[new:end], trim_start=trim_start, trim_end=trim_end))

    def answer_verbatim(self, text: str, *, final: bool) -> Split:
        """The next step, for an answer that no parser reads. Whitespace before it is dropped."""
        if not self._is_verbatim:
            self._is_verbatim, self._prose["text"] = True, _Prose(self.stops)
        self._emit("text", self._prose["text"].push(text, trim_start=False, trim_end=False))
        return self.take_step(last=final or self.stops.matched)

    def end_paragraph(self, kind: str) -> None:
        """Keeps any more text of this kind apart from what has come."""
        if (prose := self._prose[kind]).started and not prose.after_marker:
            prose.after_marker = True
            prose.push("\n\n", trim_start=False, trim_end=False)

    def add_call(self, name: str) -> None:
        self.marked = self._prose["text"].after_marker = True
        index = len(self._calls)
        self._calls.append((name, []))
        self._step.tool_calls.append({"index": index, **self._call(index)})

    def add_arguments(self, text: str) -> None:
        if text:
            self._calls[-1][1].append(text)
            if not self._step.tool_calls:
                self._step.tool_calls.append({"index": len(self._calls) - 1, "function": {"arguments": ""}})
            self._step.tool_calls[-1]["function"]["arguments"] += text

    def take_step(self, *, last: bool) -> Split:
        if last and not self._ended:
            self._ended = True
            for kind, prose in self._prose.items():
                is_kept = self._is_verbatim and kind == "text"
                self._emit(kind, prose.finish(trim_end=self.marked and not is_kept))
        step, self._step = self._step, Split()
        return step

    def _call(self, index: int) -> dict[str, Any]:
        name, pieces = self._calls[index]
        digest = hashlib.blake2b(f"{self._key} {index}".encode(), digest_size=12).hexdigest()
        function = {"name": name, "arguments": "".join(pieces)}
        return {"id": f"call_{digest}", "type": "function", "function": function}

    def _emit(self, kind: str, text: str) -> None:
        if text:
            self._pieces[kind].append(text)
            setattr(self._step, kind, getattr(self._step, kind) + text)


class Parser(Protocol):
    """Splits one reply as it arrives."""

    parts: ReplyParts
    stops: StopStrings  # the answer's
    inside: str | None  # "reasoning", "text" or "calls", if a marker has opened such a part

    @property
    def finished(self) -> bool: ...

    @property
    def in_call(self) -> bool: ...

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> Split: ...
