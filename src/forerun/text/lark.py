"""What a reply may be, written in llguidance's dialect of Lark: any thinking, then JSON or tool calls."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError
from forerun.text.json_rule import json_rule, quoted
from forerun.text.response_format import Marker, ResponseFormat
from forerun.text.tag_rules import tag_rules, takes_tags

MAX_GAP = 4  # characters of whitespace between the parts of a reply


@dataclass(frozen=True)
class Wanted:
    """An answer that fits `schema`, or calls of `functions`."""

    schema: Mapping[str, Any] | None
    functions: Sequence[Mapping[str, Any]]
    several: bool
    may_think: bool
    inside: str | None  # the kind of region that the prompt has opened


def lark(wanted: Wanted, form: ResponseFormat, ends: Set[str]) -> str:
    """`ends` spells the end tokens, which close a region without being text."""
    rules, choices, lead = [f"GAP: /[ \\n]{{1,{MAX_GAP}}}/"], [], ""
    thinking = form.regions.get("reasoning")
    if thinking and wanted.inside == "reasoning":
        lead = "thought"
    elif form.think and wanted.may_think:
        lead = f"(GAP? {quoted(form.think)} thought)?"
    if thinking and lead:
        rules.append(f"thought[lazy]: /(?s:.*)/ {quoted(_spelled(thinking.close))}")
    if wanted.schema is not None:
        marker = form.regions["text"].open if "text" in form.regions and wanted.inside != "text" else None
        choices.append(f"{quoted(_spelled(marker)) if marker else ''} answer")
        rules.append(f"answer: {json_rule(wanted.schema, strict=True)}")
    if wanted.functions:
        choices.append("calls")
        rules += _calls(wanted, form, ends)
    return "\n".join([f"start: {lead} GAP? ({' | '.join(choices)})", *rules])


def _calls(wanted: Wanted, form: ResponseFormat, ends: Set[str]) -> list[str]:
    region, keys = form.regions["calls"], form.syntax.keys
    if keys is None and not takes_tags(form.syntax):
        raise ForerunError(
            "This model writes its tool calls neither as JSON nor in known tags, so they cannot be enforced; "
            "use tool_choice='auto', and no schema beside the tools."
        )
    start, close = _spelled(region.open) if keys else "", _closing(region.close, ends)
    if start == "<tool_call>":
        start, close = f"{start}\n", f"\n{close}"
    several = wanted.several and not form.single
    last = bool(close) and close in ends
    close = "" if last else close
    rules = []
    for index, function in enumerate(wanted.functions):
        name, schema = function["name"], function.get("parameters") or {"properties": {}}
        strict = bool(function.get("strict"))
        head = f'{{"{keys[0]}": {quoted(name)}, "{keys[1]}": ' if keys else _spelled(region.open, name)
        if schema.get("properties") == {}:
            schema = {"additionalProperties": False, **schema}
        rules += [f"tool{index}: {quoted(head)} arguments{index} {quoted('}' if keys else '')}"]
        if keys is None:
            rules += tag_rules(f"arguments{index}", schema, strict=strict)
        else:
            rules += [f"arguments{index}: {json_rule({**schema, 'type': 'object'}, strict=strict)}"]
    rules.append(f"tool: {' | '.join(f'tool{index}' for index in range(len(wanted.functions)))}")
    if form.syntax.each:
        more = '(", " tool)*' * several
        return [f'calls: {quoted(start)} " "? "[" tool {more} {quoted("]" + close)}', *rules]
    more = "(GAP? call)* GAP?" * (several and not last)
    return [f"calls: call {more}", f"call: {quoted(start)} tool {quoted(close)}", *rules]


def _closing(marker: Marker | None, ends: Set[str]) -> str:
    """Nothing, for a pattern that the reply's end fits and that has no spelling."""
    if marker is None or (marker.spelled() is None and any(map(marker.pattern.fullmatch, ends))):
        return ""
    return _spelled(marker)


def _spelled(marker: Marker | None, name: str = "") -> str:
    if marker is None or (text := marker.spelled(name)) is None:
        shown = "nothing" if marker is None else f"the pattern {marker.pattern.pattern!r:.80}"
        raise ForerunError(
            f"The model's response template marks a part with {shown}, which a grammar cannot write; "
            "drop schema and tool_choice."
        )
    return text
