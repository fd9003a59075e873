"""Qwen's `<parameter=key>` tags. Nothing in a value is escaped, so it may spell the markup around it.

Tags that can be read in two ways raise ValueError.
"""

import json
import re
from collections.abc import Iterator, Set
from contextlib import suppress

from forerun.text.parsing.exact_json import unique
from forerun.text.parsing.schema_choices import References, Schema, declared, required

OPEN, CLOSE = "<parameter=", "</parameter>"

# Only one newline on each side is markup: a value may be indented code.
_OPENING = re.compile(rf"{OPEN}([^>\n]+)>(\n?)")
_CLOSING = re.compile(rf"\n?{CLOSE}\s*(?={OPEN}[^>\n]+>|\Z)")
_MARKUP = re.compile(r"</?(?:parameter|function|tool_call)\b")
_ON_A_NEW_LINE = re.compile(rf"\n{_OPENING.pattern}")


def read_tags(body: str, parameters: Schema, *, mend: bool) -> dict[str, str]:
    """The value of each key. With `mend`, closing tags that the model left out are supplied."""
    choices = list(References(parameters).choices([parameters]))
    keys, needed = ({key for choice in choices for key in of(choice)} for of in (declared, required))
    tags = list(_tags(body.lstrip(), keys))
    missing, pairs = keys - {key for key, _, _ in tags}, []
    for key, value, ending in tags:
        if ending == "json" or (ending and _is_one_value(value, missing, on_own_lines=ending == "line")):
            pairs.append((key, value))
            continue
        # An opening tag in a value is a real one only if the call would lack it otherwise.
        first, *more = _ON_A_NEW_LINE.split(value)
        pairs += (mended := [(key, first), *zip(more[::3], more[2::3], strict=True)])
        if not mend or not missing & needed >= {*more[::3]} or any(_has_markup(*each) for each in mended):
            raise ValueError(f"the end of {key!r} is unclear")
    return unique(pairs)


def _tags(body: str, keys: Set[str]) -> Iterator[tuple[str, str, str | None]]:
    """Each key and value, and how it ends: after "json", on a new "line", "inline", or not at all."""
    place = 0
    while place < len(body):
        if not (opening := _OPENING.match(body, place)):
            raise ValueError("there is text outside the tags")
        key, start, closing = opening[1].strip(), opening.end(), None
        if body.startswith(("{", "["), start):
            with suppress(ValueError, RecursionError):
                closing = _CLOSING.match(body, json.JSONDecoder().raw_decode(body, start)[1])
        if closing:
            ending = "json"
        elif closing := _CLOSING.search(body, start):
            ending = "line" if closing[0].startswith("\n") else "inline"
        else:
            yield key, body[start:].removesuffix("\n"), None
            return
        place = closing.end()
        following = _OPENING.match(body, place)
        out_of_style = ending == "inline" and opening[2] and closing.start() > start
        if out_of_style and following and keys and following[1] not in keys:
            raise ValueError(f"{key!r} may quote these tags")
        yield key, body[start : closing.start()], ending


def _is_one_value(value: str, missing: Set[str], *, on_own_lines: bool) -> bool:
    """Tags in the middle of a line are quoted ones, if the real ones have lines of their own."""
    if OPEN not in value and CLOSE not in value:
        return True
    like_markup = re.search(rf"(?m)^\s?(?:{OPEN}|{CLOSE})|{CLOSE}\s*<", value)
    return on_own_lines and not like_markup and not any(key in missing for key, _ in _OPENING.findall(value))


def _has_markup(key: str, value: str) -> bool:
    """A misspelt closing tag counts."""
    return bool(_MARKUP.search(value) or re.search(rf"</(?:par\w*|{re.escape(key)})>?\s*\Z", value))
