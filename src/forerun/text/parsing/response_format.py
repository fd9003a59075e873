"""How a model marks its thinking, its answer and its tool calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import regex  # unlike `re`, it tells when a match may be under way

from forerun.text.parsing.call_syntax import CallSyntax
from forerun.text.parsing.reply_parts import Parser, ReplyParts

NAME = regex.compile(r"\(\?P<name>([^()]*)\)")  # the group of a marker's pattern that holds a tool's name
TAG = regex.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass(frozen=True)
class Marker:
    pattern: Any
    literals: tuple[str, ...] = ()
    spelling: str | None = None
    trigger: str | None = None

    @classmethod
    def read(cls, spec: Mapping[str, Any], key: str) -> Self | None:
        if f"{key}_pattern" in spec:
            pattern = regex.compile(spec[f"{key}_pattern"], regex.DOTALL)
            return cls(pattern, (), spec.get(f"{key}_spelling"), spec.get(f"{key}_trigger"))
        if key not in spec:
            return None
        literals = (spec[key],) if isinstance(spec[key], str) else tuple(spec[key])
        if not literals or not all(literals):
            raise ValueError(f"{key!r} is empty")
        longest_first = sorted(literals, key=len, reverse=True)
        return cls(regex.compile("|".join(map(regex.escape, longest_first))), literals)

    def may_grow(self, match: Any) -> bool:
        """Whether more text could make this match a longer one."""
        rest = match.string[match.start() :]
        if not self.literals:
            return bool(rest == match[0])
        return any(each != rest and each.startswith(rest) for each in self.literals)

    def spelled(self, name: str = "") -> str | None:
        """One way to write it, with `name` as a tool's name. None if its pattern is too free to tell."""
        if self.literals:
            return self.literals[0]
        if self.spelling is not None:
            text = self.spelling.format(name=name)
            read = self.pattern.match(text + "{") if name else None
            return text if not name or (read and read["name"] == name) else None
        required = regex.sub(r"(\\s|\\n|(?<!\\)\.)[*?]\??", "", self.pattern.pattern).replace(r"\n", "\n")
        required = regex.sub(r"\(\?P<id>[^()]*\)", "0" * 9, required)  # Mistral's; the parser makes its own
        around = NAME.split(required)[::2]
        text = name.join(regex.sub(r"\\(\W)", r"\1", part) for part in around)
        return text if self.pattern.fullmatch(text) else None


@dataclass(frozen=True)
class Region:
    """A part of a reply. The one with no `open` marker takes all text outside the others."""

    open: Marker | None
    close: Marker | None


@dataclass(frozen=True)
class ResponseFormat:
    regions: Mapping[str, Region]  # by kind: "reasoning", "text" or "calls"
    parser_type: Callable[["ResponseFormat", ReplyParts, str], Parser]
    syntax: CallSyntax = field(default_factory=CallSyntax)
    anchor: Marker | None = None  # where the assistant's turn starts; the known formats have none
    spellings: str = ""  # a text in which every marker occurs
    single: bool = False  # a turn holds one call at most
    answer_tags: Region | None = None  # may enclose an answer that follows the thinking
    # Each is a text, and what would go on from it to a call, where the calls' marker alone does not tell.
    call_starts: Sequence[tuple[str, str]] = ()
    is_harmony: bool = False  # which has a grammar of its own

    def parser(self, parts: ReplyParts | None = None, opening: str = "") -> Parser:
        """The prompt has written the `opening`."""
        return self.parser_type(self, parts or ReplyParts(), opening)

    @property
    def think(self) -> str:
        """The marker that opens the thinking, or nothing if it has no fixed spelling."""
        thinking = self.regions.get("reasoning")
        return (thinking.open.spelled() or "") if thinking and thinking.open else ""

    def openers(self, *kinds: str) -> list[Marker]:
        return [region.open for kind, region in self.regions.items() if kind in kinds and region.open]

    def naming(self, names: Collection[str]) -> Self:
        """A copy whose call marker accepts these tools' names, where its pattern is too narrow for them."""
        if (calls := self.regions.get("calls")) is None or calls.open is None:
            return self
        pattern = calls.open.pattern.pattern
        group = None if calls.open.literals else NAME.search(pattern)
        if not group or group[1].startswith("[^") or all(regex.fullmatch(group[1], each) for each in names):
            return self
        letters = "".join(f"\\U{ord(each):08x}" for each in sorted({*regex.findall(r"\W", "".join(names))}))
        wider = regex.compile(
            rf"{pattern[: group.start(1)]}[\w{letters}]+{pattern[group.end(1) :]}", regex.DOTALL
        )
        calls = replace(calls, open=replace(calls.open, pattern=wider))
        return replace(self, regions={**self.regions, "calls": calls})

    def opening(self, prompt: str) -> str:
        """The part of the reply that the prompt has already written."""
        if self.anchor is not None:
            ends = [match.end() for match in self.anchor.pattern.finditer(prompt)]
            return prompt[ends[-1] :] if ends else ""
        if (thinking := self.regions.get("reasoning")) is None or thinking.close is None:
            return ""
        close = thinking.close.literals[0]
        openings = {self.think: self.think, close: self.think + close}
        return next((text for end, text in openings.items() if prompt.rstrip().endswith(end)), "")
