"""What a reply may be, written in llguidance's dialect of Lark: any thinking, then JSON or tool calls."""

import re
from collections.abc import Mapping, Set
from typing import Any

from forerun.errors import ForerunError
from forerun.text.grammar.json_rule import JsonRules, json_rules
from forerun.text.grammar.keyword_rules import KeywordRules
from forerun.text.grammar.matcher import MAX_GAP, fault
from forerun.text.grammar.patterns import ANY_TEXT, quoted, slashed
from forerun.text.grammar.plain_schema import JOINS
from forerun.text.grammar.tag_rules import TagRules
from forerun.text.grammar.wanted import Wanted
from forerun.text.parsing import harmony, python_calls
from forerun.text.parsing.call_syntax import PARAMETER_TAGS, PYTHON_CALLS
from forerun.text.parsing.known_formats import BARE_CALL
from forerun.text.parsing.response_format import NAME, TAG, Marker, ResponseFormat

_WAY_OUT = "drop the constraint, tool_choice and the tools' strict"
_COMMON = (f"GAP: /[ \\n]{{1,{MAX_GAP}}}/", f"TEXT: /{ANY_TEXT}/")
_SOME_NAME = "SomeTool"
_PARAMETER_RULES = {PARAMETER_TAGS: TagRules, PYTHON_CALLS: KeywordRules}


def lark(wanted: Wanted, form: ResponseFormat, ends: Set[str]) -> str:
    """`ends` spells the end tokens, which close a region without being text."""
    rules = [*_COMMON]
    if form.is_harmony:
        return "\n".join([*_harmony(wanted), *rules])
    calls = _Calls(wanted, form, ends) if wanted.functions else None
    thinking = form.regions.get("reasoning")
    thinks = thinking and (wanted.inside == "reasoning" or (form.think and wanted.may_think))
    if calls and wanted.lazy:
        thought_end = thinking.close.spelled() if thinks and thinking and thinking.close else None
        return "\n".join([*calls.in_free_text(thought_end), *rules, *calls.rules])
    choices = []
    if wanted.schema is not None:
        marker = form.regions["text"].open if "text" in form.regions and wanted.inside != "text" else None
        answer = json_rules("answer", wanted.schema, strict=True)
        choices.append(f"{quoted(_spelled(marker)) if marker else ''} {answer.of(answer.root)}")
        rules += answer.lines
    if calls:
        choices.append("calls")
        rules += calls.rules
    start = "reply"
    if thinking and thinks:
        start = "thinking" if wanted.inside == "reasoning" else f"GAP? {quoted(form.think)} thinking | reply"
        # A model may end its reply with calls that it wrote before it had closed its thinking.
        early_call = " | found_call (GAP? | thinking)" if calls and calls.can_be_found else ""
        rules += [
            f"thinking: thought reply{early_call}",
            f"thought[lazy]: TEXT {quoted(_spelled(thinking.close))}",
        ]
    return "\n".join([f"start: {start}", f"reply: GAP? ({' | '.join(choices)})", *rules])


def preamble(form: ResponseFormat, inside: str | None, *, may_think: bool) -> str:
    """What may come before an answer that has a grammar of its own."""
    gap, between = ("", quoted(harmony.TURN)) if form.is_harmony else ("GAP?", "")
    start, rules = " ".join([gap, *(quoted(_spelled(each)) for each in form.openers("text"))]), [*_COMMON]
    if (thinking := form.regions.get("reasoning")) and (may_think or inside == "reasoning"):
        rules.append(f"thought[lazy]: TEXT {quoted(_spelled(thinking.close))}")
        thought = f"thought {between}"
        start = f"{thought if inside == 'reasoning' else f'({gap} {quoted(form.think)} {thought})?'} {start}"
    return "\n".join([f"start: {start}", *rules])


class _Calls:
    """Its `rules` have `calls`, and a `found_call`, which is any text and then a call that opens in it."""

    def __init__(self, wanted: Wanted, form: ResponseFormat, ends: Set[str]) -> None:
        region, self._keys = form.regions["calls"], form.syntax.keys
        self._parser = form.syntax.parser
        if self._keys is None and self._parser not in _PARAMETER_RULES:
            raise ForerunError(
                "This model writes its tool calls neither as JSON or Python nor in known tags, so they "
                f"cannot be enforced; {_WAY_OUT}."
            )
        self._open, self._lazy, self.rules = region.open, wanted.lazy, list[str]()
        start = _spelled(region.open, "" if self._keys else _SOME_NAME).partition(_SOME_NAME)[0]
        close = _closing(region.close, ends)
        if start == "<tool_call>":
            start, close = f"{start}\n", f"\n{close}"
        last = bool(close) and close in ends
        self._close = "" if last else close
        several = wanted.several and not form.single
        self._bare = bool(self._keys) and not start and bool(region.open and region.open.trigger)
        self._arguments = {
            each["name"]: self._add_arguments(i, each) for i, each in enumerate(wanted.functions)
        }
        tools = " | ".join(self._tool(name, start) for name in self._arguments)
        more = ('(", " tool)*' if self._parser == PYTHON_CALLS else '(", {" tool)*') * several
        one, listed = f"tool {quoted(self._close)}", f"tool {more} {quoted(']' + self._close)}"
        if self._parser == PYTHON_CALLS and "lines" in form.syntax.args:
            lines = " ".join(["tool", '("\\n" tool)*' * several, quoted(self._close)])
            call, openings = f"{quoted(start)} {lines}", {"": f"GAP? {lines}"}
        elif self._parser == PYTHON_CALLS:
            call, openings = f"{quoted(start + '[')} {listed}", {r"/\s*\[/": listed}
        elif form.syntax.each:
            call, openings = f'{quoted(start)} " "? "[{{" {listed}', {r"/\s*\[\s*\{/": listed}
        elif self._keys:
            call, openings = f"{quoted(start + '{')} {one}", {r"/\s*\{/": one, r"/\s*\[\s*\{/": listed}
        else:
            call, openings = f"{quoted(start)} {one}", {"": one}
        self._more = "(GAP? call)* GAP?" * (several and not last and not form.syntax.each)
        self.rules += [f"calls: call {self._more}", f"call: {call}", f"tool: {tools}"]
        trigger = self._trigger()
        self.can_be_found = bool(trigger) and not fault(f'start: T\nT: {trigger} "."', 0)
        if self.can_be_found:
            self.rules += [f"opening{i}[lazy]: TEXT {trigger} {each}" for i, each in enumerate(openings)]
            found = [f"opening{i} {rest}" for i, rest in enumerate(openings.values())]
            # Within a line, a marker may be a mere mention. At a line's start it always opens a call.
            if self._lazy and (marker := TAG.match(start)) and (self._keys or marker[0] != start):
                first = f'"{{" {one}' if self._keys else one
                body = f'"[" GAP? "{{" {listed}' if form.syntax.each else first
                self.rules.append(f'marker[lazy]: (TEXT "\\n")? {quoted(marker[0])}')
                found.append(f"marker GAP? {quoted(start[marker.end() :].lstrip())} {body}")
            self.rules.append(f"found_call: {' | '.join(found)}")

    def in_free_text(self, thought_end: str | None) -> list[str]:
        if not self.can_be_found:
            raise ForerunError(f"No grammar can tell where this model's calls start in its text; {_WAY_OUT}.")
        # With no marker to close a call, text after it could be taken for more of it.
        after = "free" if self._close else self._more
        if thought_end and not self._close:
            after += f" ({quoted(thought_end)} free)?"
        rules, starts = [f"free: TEXT? | found_call {after}"], ["free"]
        for index, (name, arguments) in enumerate(self._arguments.items() if self._bare else ()):
            rules.append(
                f"bare{index}[lazy]: {slashed(BARE_CALL[0])} {quoted(quoted(name))} {slashed(BARE_CALL[1])}"
            )
            starts.append(f'bare{index} " "? {arguments} "}}"')
        return [f"start: {' | '.join(starts)}", *rules]

    def _add_arguments(self, index: int, function: Mapping[str, Any]) -> str:
        rules = _argument_rules(index, function, lazy=self._lazy)
        name = (
            _PARAMETER_RULES[self._parser](rules).arguments() if self._keys is None else rules.of(rules.root)
        )
        self.rules += rules.lines
        return name

    def _tool(self, name: str, start: str) -> str:
        """From where its opening ends: inside the call's object, or before the name in the marker."""
        if self._parser == PYTHON_CALLS:
            if not re.fullmatch(python_calls.NAME, name):
                raise _unspellable(name)
            return f"{quoted(name + '(')} {self._arguments[name]}"
        if not self._keys:
            return f"{quoted(_spelled(self._open, name).removeprefix(start))} {self._arguments[name]}"
        head = f'"{self._keys[0]}": {quoted(name)}, "{self._keys[1]}": '
        return f'{quoted(head)} {self._arguments[name]} "}}"'

    def _trigger(self) -> str:
        """Each way to write the opening marker, up to the name if that is in it."""
        if self._open is None:
            return ""
        if self._open.literals:
            return f"({' | '.join(map(quoted, self._open.literals))})"
        pattern = self._open.trigger or NAME.split(self._open.pattern.pattern)[0]
        return pattern and slashed(pattern)


def _argument_rules(index: int, function: Mapping[str, Any], *, lazy: bool) -> JsonRules:
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    if schema.get("properties") == {} and not schema.keys() & {*JOINS, "required"}:
        schema = {"additionalProperties": False, **schema}
    strict = bool(function.get("strict"))
    # A tool that is not strict stays unconstrained, even beside a strict one.
    return json_rules(f"tool{index}", {"type": "object"} if lazy and not strict else schema, strict=strict)


def _harmony(wanted: Wanted) -> list[str]:
    """From the turn's start. Each header is one terminal, so that the lexer never has to go back."""
    channel, constrain, message, end, turn = map(
        quoted, (harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE, harmony.END, harmony.TURN)
    )
    choices, rules = [], [f'JSON: (" "? {constrain} "json" | " json")? {message}']
    if wanted.schema is not None:
        answer = json_rules("answer", wanted.schema, strict=True)
        choices.append(f"FINAL {answer.of(answer.root)}")
        rules += [f'FINAL: {channel} "final" JSON', *answer.lines]
    if wanted.functions:
        rules.append(f'CALLING: {channel} ("commentary" | "analysis")')
    for index, function in enumerate(wanted.functions):
        if not re.fullmatch(rf"[^\s<]{{1,{harmony.LONGEST_NAME}}}", name := function["name"]):
            raise _unspellable(name)
        to, arguments = (
            quoted(f" to={harmony.FUNCTIONS}{name}"),
            _argument_rules(index, function, lazy=wanted.lazy),
        )
        choices.append(f"CALL{index} {arguments.of(arguments.root)}")
        rules += [f"CALL{index}: (CALLING {to} | {to} CALLING) JSON", *arguments.lines]
    start = "reply"
    if wanted.lazy:
        start = f"(said {turn})* (reply | LAST)"
        header = f'{channel} ("analysis" | "commentary" | "final") JSON'
        rules += [f"said[lazy]: {header} TEXT {end}", f"LAST: {header} TEXT"]
    elif wanted.may_think:
        start = f"(thought {turn})? reply"
        rules.append(f"thought[lazy]: {quoted(harmony.THINK)} TEXT {end}")
    return [f"start: {start}", f"reply: {' | '.join(choices)}", *rules]


def _closing(marker: Marker | None, ends: Set[str]) -> str:
    """Nothing, for a pattern that the reply's end fits and that has no spelling."""
    if marker is None or (marker.spelled() is None and any(map(marker.pattern.fullmatch, ends))):
        return ""
    return _spelled(marker)


def _spelled(marker: Marker | None, name: str = "") -> str:
    if marker is not None and (text := marker.spelled(name)) is not None:
        return text
    if marker is not None and name and marker.spelled(_SOME_NAME) is not None:
        raise _unspellable(name)
    shown = "nothing" if marker is None else f"the pattern {marker.pattern.pattern!r:.80}"
    raise ForerunError(
        f"The model's response template marks a part with {shown}, which a grammar cannot write; {_WAY_OUT}."
    )


def _unspellable(name: str) -> ForerunError:
    return ForerunError(f"This model's markup cannot hold the tool's name {name!r:.60}; rename the tool.")
