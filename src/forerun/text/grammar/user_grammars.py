"""A call's `regex` or `grammar` as llguidance takes it, within limits on its stack and its time."""

import json
import re

from llguidance import regex_to_lark

from forerun.errors import ForerunError
from forerun.text.grammar.gbnf import as_lark, is_gbnf
from forerun.text.grammar.pattern_limits import require_quick_lark

# llguidance recurses along rules and their brackets, where a full stack would end the process.
_MAX_LEVELS = 1500
_MAX_ANDS = 100  # since its time grows with the cube of an intersection's size
# The first three alternatives only skip comments, strings and regexes.
_LARK_PARTS = re.compile(
    r"""(?://|\#).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\[\s\S]|[^/\\])*+/?
    |(?P<refused>[\[,]\s*+(?:max_tokens|stop|temperature)\s*+=|<[^\s<>]++>|%json|%lark)
    |(?P<rule>:)|(?P<and>&)|(?P<open>[(\[])|(?P<close>[)\]])""",
    re.VERBOSE,
)
_WAYS_OUT = {"<": "write its text in quotes", "%": "write its rules, or use schema"}


def of_regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which llguidance would drop
        raise ForerunError("The regex ends in a lone backslash; double it, or take it out.")
    return _bounded("regex", f"start: /{regex_to_lark(pattern)}/")


def of_grammar(grammar: str) -> str:
    return _bounded("grammar", as_lark(grammar) if is_gbnf(grammar) else grammar)


def alone(lark: str, *, after_space: bool) -> str:
    """As a grammar of its own, whose names and %ignore reach nothing else."""
    space = [{"lark_grammar": 'start: " " @answer'}] * after_space
    return json.dumps({"grammars": [*space, {"name": "answer", "lark_grammar": lark}]})


def _bounded(subject: str, lark: str) -> str:
    """llguidance can neither roll back a rule with a refused option, nor know our special tokens."""
    deepest, depth, ands = [0], 0, 0  # the first is of each rule, and counts the rule itself
    for part in _LARK_PARTS.finditer(lark):
        if found := part["refused"]:
            way_out = _WAYS_OUT.get(found[0], "drop it, or use lazy or suffix=")
            raise ForerunError(f"Forerun does not support {found.lstrip('[, '):.40} in a grammar; {way_out}.")
        depth = max(0, depth + bool(part["open"]) - bool(part["close"]))
        ands += bool(part["and"])
        deepest += [0] * bool(part["rule"])
        deepest[-1] = max(deepest[-1], depth + 1)
    for count, most, what in (
        (sum(deepest), _MAX_LEVELS, "rules and levels of brackets in them"),
        (ands, _MAX_ANDS, "uses of &"),
    ):
        if count > most:
            raise ForerunError(f"The {subject} has {count} {what}, and the limit is {most}; simplify it.")
    require_quick_lark(subject, lark)
    return lark
