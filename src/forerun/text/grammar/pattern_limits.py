"""Limits on what llguidance compiles slowly, since it checks its own limits only afterwards.

Its time and memory grow with the square of a run of parts that may each match nothing, as in `a?b*(c|)`.
Where case is ignored, it visits every character of a class, which takes up to 10 ms.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby

from forerun.errors import ForerunError
from forerun.text.grammar.rule_order import without_recursion

_MAX_RUN = 4000  # Its lexer gives up on far shorter ones, but does so quickly.
_MAX_FOLDED = 500

_OPERATORS = r"(?P<close>\))|(?P<bar>\|)|(?P<optional>[?*]|\{\s*+0*+\s*+[,}][\s0-9}]*+)"
_REGEX = re.compile(
    rf"""(?P<flags>\(\?[a-zA-Z-]*+\))|(?P<open>\((?:\?[a-zA-Z-]*+:|\?P?<\w*+>)?)|{_OPERATORS}
    |[+^$]|(?P<space>\s)|\{{[\s0-9,]*+\}}
    |(?P<set>\[\^?\]?(?:\\.|[^\]\\])*+\]?|\\[pP](?:\{{[^{{}}]*+\}}|.))|(?P<solid>\\[xuU]\{{\w*+\}}|\\?.)""",
    re.VERBOSE | re.DOTALL,
)
_FOLDS, _VERBOSE = (re.compile(rf"\(\?[a-zA-Z]*{flag}") for flag in "ix")
_WIDE = re.compile(r"\\[pPDSWuUx]|.\[|[^\0-\u0fff]")  # Without these, a class has few characters.
_LARK = re.compile(
    rf"""(?://|\#).*|(?P<head>[\w-]++)(?:\[[^\[\]\n]*+\])?[ \t]*+:
    |(?P<empty>""i?)|(?P<solid>"(?:\\.|[^"\\\n])*+"?i?)
    |/(?P<regex>(?:\\[\s\S]|[^/\\])*+/?[a-z]*+)|(?P<open>[(\[])|(?P<bracket>\])|{_OPERATORS}|(?P<none>~\s*+0[.0-9]*+)
    |[0-9]++|(?P<name>[\w-]++)""",
    re.VERBOSE,
)

# Each with its kind. An item's number is the length of the run that it is, or 0 if it must match something.
_Parts = Iterable[tuple[str | None, int]]


def require_quick_patterns(subject: str, patterns: Collection[str]) -> None:
    _require_few_folds(subject, patterns)
    for pattern in patterns:
        _pattern_run(subject, pattern)


def require_quick_lark(subject: str, lark: str) -> None:
    rules: dict[str, list[re.Match[str]]] = {}
    parts = rules[""] = []
    for part in _LARK.finditer(lark):
        if part["head"]:
            parts = rules.setdefault(part["head"], [])
        else:
            parts.append(part)
    _require_few_folds(subject, (_pattern(it) for parts in rules.values() for it in parts if it["regex"]))
    uses = {name: {each["name"] for each in parts} & rules.keys() for name, parts in rules.items()}
    runs: dict[str, int] = {}
    for name in dict.fromkeys([*without_recursion(uses), *rules]):
        runs[name] = _run(subject, _lark_parts(subject, rules[name], runs))


def _require_few_folds(subject: str, patterns: Iterable[str]) -> None:
    parts = (part for each in patterns if _FOLDS.search(each) for part in _REGEX.finditer(each))
    if (count := sum(bool(_WIDE.search(part["set"] or "")) for part in parts)) > _MAX_FOLDED:
        raise ForerunError(
            f"The {subject} has {count} Unicode classes under (?i), and the limit is {_MAX_FOLDED}; "
            "take that flag out."
        )


def _pattern(part: re.Match[str]) -> str:
    pattern, _, flags = part["regex"].rpartition("/")
    return f"(?{flags}){pattern}"


def _pattern_run(subject: str, pattern: str) -> int:
    """The length of the run that the whole pattern is, or 0. One that holds too long a run is refused."""
    items = ("set", "solid") if _VERBOSE.search(pattern) else ("set", "solid", "space")
    kinds = (part.lastgroup for part in _REGEX.finditer(pattern))
    return _run(subject, (("item" if kind in items else kind, 0) for kind in kinds))


def _lark_parts(
    subject: str, parts: Iterable[re.Match[str]], runs: Mapping[str, int]
) -> Iterator[tuple[str | None, int]]:
    for part in parts:
        match kind := part.lastgroup:
            case "name":
                yield "item", runs.get(part[0], 1)  # A rule that is not known yet is recursive.
            case "regex":
                yield "item", _pattern_run(subject, _pattern(part))
            case "solid" | "empty":
                yield "item", int(kind == "empty")
            case "bracket":
                yield from (("close", 0), ("optional", 0))
            case _:
                yield "optional" if kind == "none" else kind, 0


def _run(subject: str, parts: _Parts) -> int:
    groups: list[list[list[int]]] = [[[]]]  # those that are open, each with its alternatives' items
    for kind, run in parts:
        items = groups[-1][-1]
        match kind:
            case "item":
                items.append(run)
            case "optional" if items:
                items[-1] = items[-1] or 1
            case "bar":
                groups[-1].append([])
            case "open":
                groups.append([[]])
            case "close" if len(groups) > 1:
                closed = groups.pop()
                groups[-1][-1].append(_group_run(subject, closed))
    return _group_run(subject, groups[0])


def _group_run(subject: str, alternatives: list[list[int]]) -> int:
    longest = max((sum(run) for items in alternatives for _, run in groupby(items, bool)), default=0)
    if longest > _MAX_RUN:
        raise ForerunError(
            f"The {subject} has {longest} optional parts in a row, and the limit is {_MAX_RUN}; simplify it."
        )
    return max((sum(items) or 1 for items in alternatives if all(items)), default=0)
