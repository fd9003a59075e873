"""llama.cpp's GBNF, written in llguidance's dialect of Lark.

llguidance's own converter loses the leading zeros of an escape, and its dot matches no line break.
"""

import re
from collections.abc import Iterator

from forerun.errors import ForerunError
from forerun.text.grammar.patterns import quoted
from forerun.text.grammar.rule_order import without_recursion

_CHARACTER = r"""\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[trn\\"\[\]-])|[^\\]"""
_PART = re.compile(
    rf"""(?P<space>\s+|\#.*)|(?P<head>[\w-]+)\s*::=|(?P<name>[\w-]+)
    |"(?P<literal>(?:(?!")(?:{_CHARACTER}))*+)"|\[(?P<set>(?:(?!\])(?:{_CHARACTER}))*+)\]
    |(?P<operator>[()|*+?.]|\{{\s*[0-9]+\s*(?:,\s*[0-9]*\s*)?\}})""",
    re.VERBOSE,
)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_FIRST_RULE = re.compile(r"(?:\s|\#.*)*+[\w-]+\s*::=")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}

_Parts = list[tuple[str, str]]  # each with its kind


def is_gbnf(grammar: str) -> bool:
    return bool(_FIRST_RULE.match(grammar))


def as_lark(gbnf: str) -> str:
    """A rule that reaches no recursion becomes a terminal, which is matched exactly and fast."""
    rules = _rules(gbnf)
    uses = {name: {text for kind, text in parts if kind == "name"} for name, parts in rules.items()}
    for name in sorted({"root"}.union(*uses.values()) - rules.keys()):
        raise ForerunError(f"The grammar has no rule {name!r:.60}; define it.")
    names = {name: f"rule{index}" for index, name in enumerate(rules)}
    names |= {name: names[name].upper() for name in without_recursion(uses)}
    lines = [f"{names[name]}: {' '.join(_body(parts, names))}" for name, parts in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(gbnf: str) -> dict[str, _Parts]:
    rules: dict[str, _Parts] = {}
    parts, place = _Parts(), 0
    while place < len(gbnf):
        if not (part := _PART.match(gbnf, place)) or not (kind := part.lastgroup):
            line, is_token = gbnf.count("\n", 0, place) + 1, gbnf.startswith(("<", "!<"), place)
            way_out = "write a token's text in quotes" if is_token else "correct it"
            raise ForerunError(
                f"The grammar's line {line} cannot be read at {gbnf[place : place + 20]!r}; {way_out}."
            )
        if kind == "head":
            parts = rules[part[kind]] = []
        elif kind != "space":
            parts.append((kind, part[kind]))
        place = part.end()
    return rules


def _body(parts: _Parts, names: dict[str, str]) -> Iterator[str]:
    for kind, text in parts:
        if kind == "name":
            yield names[text]
        elif kind == "literal":
            yield quoted("".join(map(_character, re.findall(_CHARACTER, text)))) or '""'
        elif kind == "set":
            spans = (filter(None, span) for span in _RANGE.findall(text.removeprefix("^")))
            members = ("-".join(f"\\x{{{ord(_character(each)):x}}}" for each in span) for span in spans)
            yield f"/[{'^' * text.startswith('^')}{''.join(members)}]/"
        else:
            yield "/(?s:.)/" if text == "." else "".join(text.split())


def _character(spelled: str) -> str:
    if len(spelled) <= 2:
        return spelled if len(spelled) == 1 else _ESCAPES.get(spelled[1], spelled[1])
    if (code := int(spelled[2:], 16)) > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise ForerunError(f"The grammar's {spelled} is no character; correct it.")
    return chr(code)
