"""A model's format, from its `response_template`, which transformers defines, or else a known one."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex

from forerun.errors import one_line
from forerun.text.parsing import harmony
from forerun.text.parsing.call_syntax import PARAMETER_TAGS, CallSyntax
from forerun.text.parsing.harmony_parser import HarmonyParser
from forerun.text.parsing.known_formats import QWEN_TAGS, known_fields
from forerun.text.parsing.parameter_tags import CLOSE, OPEN
from forerun.text.parsing.reply_parser import ReplyParser
from forerun.text.parsing.response_format import Marker, Region, ResponseFormat
from forerun.text.template.chat_template import ChatTemplate

UNMARKED = ResponseFormat({"text": Region(None, None)}, ReplyParser)

_KINDS = {
    "content": "text",
    "tool_calls": "calls",
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "reasoning"),
}
_FIELD_KEYS = {
    *("open", "open_pattern", "close", "close_pattern", "content", "content_args"),
    *("repeats", "join", "optional", "transform", "transform_each"),
}


def response_format(template: Any, chat: ChatTemplate | None) -> ResponseFormat:
    """A template that cannot be followed must not keep a model from plain replies, so it only warns."""
    if harmony.is_harmony(chat):  # no response template can say all that its headers may hold
        return replace(
            _read(harmony.FIELDS),
            parser_type=HarmonyParser,
            anchor=Marker.read({"anchor": harmony.TURN}, "anchor"),
            call_starts=harmony.CALL_STARTS,
            is_harmony=True,
        )
    if template is not None:
        try:
            return _anchored(template, known_fields(chat)["tool_calls"])
        except (ValueError, TypeError, AttributeError, KeyError, regex.error) as error:
            warnings.warn(
                f"The checkpoint's response_template cannot be used ({one_line(error)}), "
                "so the chat template decides how replies are read.",
                stacklevel=2,
            )
    return _read(known_fields(chat))


def _anchored(template: Mapping[str, Any], calls: Mapping[str, Any]) -> ResponseFormat:
    """`calls` is the format of tool calls for a response template that defines none."""
    if template.get("version", 1) != 1:
        raise ValueError(f"its version is {template['version']!r}, not 1")
    if (anchor := Marker.read(template, "start_anchor")) is None:
        raise ValueError("it has no start_anchor")
    for name, spec in template["fields"].items():
        if name in _KINDS and (unknown := sorted(spec.keys() - _FIELD_KEYS)):
            raise ValueError(f"{name!r} has the unknown key {unknown[0]!r}")
    fields = {"tool_calls": calls, **template["fields"]}
    opener = Marker.read(fields["tool_calls"], "open")
    tags = CallSyntax.read(fields["tool_calls"]).parser == PARAMETER_TAGS
    if tags and opener and opener.pattern.match(QWEN_TAGS["open_spelling"].format(name="f")):
        fields["tool_calls"] = QWEN_TAGS  # which knows the tags that these models leave out
    return replace(_read(fields), anchor=anchor)


def _read(fields: Mapping[str, Any]) -> ResponseFormat:
    regions, syntax = {}, CallSyntax()
    for name, spec in fields.items():
        if name not in _KINDS:
            warnings.warn(
                f"The response_template's field {name!r} is not split from the reply.", stacklevel=2
            )
            continue
        region = regions[_KINDS[name]] = Region(Marker.read(spec, "open"), Marker.read(spec, "close"))
        if name == "tool_calls":
            if region.open is None:
                raise ValueError("nothing opens 'tool_calls'")
            syntax = CallSyntax.read(spec)
        elif spec.get("content", "text") != "text" or spec.get("transform") is not None:
            raise ValueError(f"{name!r} is not plain text")
    if "text" not in regions and all(region.open for region in regions.values()):
        regions["text"] = Region(None, None)
    spellings = json.dumps(fields, ensure_ascii=False).replace("\\", "").replace("?P<", "")
    spellings += f"{OPEN}{CLOSE}" * (syntax.parser == PARAMETER_TAGS)
    tags = fields.get("thinking", {}).get("answer")
    return ResponseFormat(
        regions,
        ReplyParser,
        syntax,
        spellings=spellings,
        single="single" in fields["tool_calls"],
        answer_tags=Region(Marker.read(tags, "open"), Marker.read(tags, "close")) if tags else None,
    )
