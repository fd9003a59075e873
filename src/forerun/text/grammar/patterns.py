"""A schema's patterns, formats and whole numbers as terminals of a grammar, where they stand outside JSON."""

import json
import re

_PARTS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # as JSON Schema means them
ANY_TEXT = "(?s:.*)"

_DAY = (
    r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+S|\d+M(?:\d+S)?|\d+H(?:\d+M(?:\d+S)?)?)"
_GROUP = "[0-9A-Fa-f]{1,4}"
_UP_TO = ["", *(f"(?:{_GROUP}(?::{_GROUP}){{0,{more}}})?" for more in range(7))]  # so many groups
_LABEL = r"[0-9A-Za-z](?:[0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_ATOM = r"[\w!#$%'*+/=?^`{|}-]+"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_PART = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
FORMATS = {
    "date": _DAY,
    "time": _TIME,
    "date-time": f"(?:{_DAY})T{_TIME}",
    "duration": rf"P(?:\d+W|{_HOURS}|(?:\d+D|\d+M(?:\d+D)?|\d+Y(?:\d+M(?:\d+D)?)?)(?:{_HOURS})?)",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_UP_TO[n]}::{_UP_TO[7 - n]}" for n in range(8))]),
    "uri": rf"[A-Za-z][0-9A-Za-z+.-]*:{_URI_PART}(?:#{_URI_PART})?",
    "uuid": r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}


def quoted(text: str) -> str:
    """Lark has no empty literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def slashed(pattern: str) -> str:
    """The pattern as a literal of Lark."""
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda each: escapes.get(each[0], each[0]), pattern) + "/"


def whole_match(pattern: str) -> str:
    return slashed(re.sub(r"\\.", lambda each: _ASCII.get(each[0], each[0]), pattern))


def found_in(pattern: str) -> str:
    """The texts in which a search finds the pattern."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PARTS.findall(pattern):
        depth += part.startswith("(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    for parts in branches:
        parts[:] = parts[1:] if parts[:1] == ["^"] else [ANY_TEXT, *parts]
        parts[:] = parts[:-1] if parts[-1:] == ["$"] else [*parts, ANY_TEXT]
    return whole_match(f"(?:{'|'.join(map(''.join, branches))})")


def without_lookarounds(pattern: str) -> str:
    """It matches all that the pattern does, and more."""
    kept, depth = [], 0
    for part in _PARTS.findall(pattern):
        if depth or part.startswith("(?"):
            depth += part.startswith("(") - (part == ")")
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


def whole_numbers(low: int | None, high: int | None) -> list[str]:
    """The alternatives for those from `low` to `high`, of any size."""
    spans = (
        ("", max(low or 0, 0), high),
        ('"-" ', max(-(high or 0), 1), None if low is None else -low),
    )
    return [
        f"{sign}(/0|[1-9][0-9]*/ & {_beyond(least, above=True)}"
        + ("" if most is None else f" & {_beyond(most, above=False)}")
        + ")"
        for sign, least, most in spans
        if most is None or least <= most
    ]


def _beyond(bound: int, *, above: bool) -> str:
    """The digits of `bound`, or of a number on that side of it."""
    digits = str(bound)
    ways = [digits, f"[0-9]{{{len(digits) + 1},}}" if above else f"[0-9]{{0,{len(digits) - 1}}}"]
    for place, digit in enumerate(map(int, digits)):
        first, last = (digit + 1, 9) if above else (0, digit - 1)
        if first <= last:
            ways.append(f"{digits[:place]}[{first}-{last}][0-9]{{{len(digits) - place - 1}}}")
    return f"/{'|'.join(ways)}/"
