"""A tool's arguments as rules of a grammar, where each stands in a tag: a string bare, the rest as JSON."""

import json
from typing import Any

from forerun.errors import ForerunError
from forerun.text.grammar.json_rule import JsonRules
from forerun.text.grammar.matcher import fault
from forerun.text.grammar.patterns import ANY_TEXT, FORMATS, found_in, quoted, slashed, whole_match
from forerun.text.grammar.plain_schema import DEFINITIONS, JOINS
from forerun.text.parsing.parameter_tags import CLOSE, OPEN
from forerun.text.parsing.schema_choices import (
    TYPES,
    Choice,
    References,
    constants,
    declared,
    of_key,
    required,
    types,
)

_MAX_TAGS = 2000  # over all the choices of a tool's schema
_OF_OBJECTS = ("const", "enum", "patternProperties", "minProperties", "maxProperties")
_END = quoted(f"\n{CLOSE}")
# A string that spells a tag could not be read back.
_BARE = f"/{ANY_TEXT}/ & ~{slashed(f'{ANY_TEXT}(?:{OPEN}|{CLOSE}){ANY_TEXT}')}"
_STARTS = {"object": r"\{", "array": r"\[", "integer": "[0-9-]", "number": "[0-9-]"}


class TagRules:
    """Adds the rules for a tool's tags to the JSON rules of its schema."""

    def __init__(self, rules: JsonRules) -> None:
        self._rules = rules
        definitions = {key.removeprefix(DEFINITIONS): each for key, each in rules.definitions.items()}
        self._references = References({"$defs": definitions})
        self._values: dict[str, str | None] = {}

    def arguments(self) -> str:
        choices = [each for each in self._references.choices([self._rules.root]) if "object" in types(each)]
        if sum(len(declared(choice)) for choice in choices) > _MAX_TAGS:
            self._refuse(f"over {_MAX_TAGS} parameters in all branches")
            choices = []
        if not (ways := [way for choice in choices if (way := self._tags(choice))]):
            self._refuse("a required parameter that no tag can hold")
        if self._references.steps <= 0:
            self._refuse("so many combinations")
            return TagRules(self._rules)._any_tags()
        return self._rules.add(" | ".join(ways)) if ways else self._any_tags()

    def _any_tags(self) -> str:
        return self._rules.add(str(self._tags(())))

    def _refuse(self, what: str) -> None:
        if self._rules.strict:
            raise ForerunError(
                f"This model writes a tool's arguments in tags, where {what} cannot be enforced; "
                "simplify the tool, or drop its strict."
            )

    def _tags(self, choice: Choice) -> str | None:
        keys, needed, tags = declared(choice), {*required(choice)}, []
        for each in choice:
            for keyword in filter(each.__contains__, _OF_OBJECTS):
                self._refuse(repr(keyword))
        for key in keys:
            spelled = key and key == key.strip() and not {*key} & {*">\n"}
            if spelled and (value := self._value(of_key(choice, key))):
                tags.append(f'({quoted(f"{OPEN}{key}>")} "\\n" {value} "\\n"){"?" * (key not in needed)}')
            elif key in needed:
                return None
        others = [each["additionalProperties"] for each in choice if "additionalProperties" in each]
        if (others or not keys) and (value := self._value(others)):
            unlisted = f" & ~({' | '.join(map(quoted, filter(None, keys)))})" if any(keys) else ""
            name = self._rules.add(f'{quoted(OPEN)} (/[^<>\\s]+/{unlisted}) ">"', terminal=True)
            tags.append(f'({name} "\\n" {value} "\\n")*')
        return f'"\\n" {" ".join(tags)}'

    def _value(self, schemas: list[Any]) -> str | None:
        """The rule for a value with its closing tag, unless none fits."""
        if (key := json.dumps(schemas)) not in self._values:
            ways = self._ways(schemas, list(self._references.choices(schemas)))
            self._values[key] = self._rules.add(" | ".join(ways)) if ways else None
        return self._values[key]

    def _ways(self, schemas: list[Any], choices: list[Choice]) -> list[str]:
        if choices and not any("string" in types(choice) for choice in choices):
            # The tool's schema has compiled, so only a part that no call needs can have a fault.
            whole = schemas[0] if len(schemas) == 1 else {"allOf": schemas}
            return [] if self._rules.fault(whole) else [f"{self._rules.of(whole)} {_END}"]
        ways, strings, taken = [], [], set()
        for choice in choices:
            if (listed := constants(choice)) is not None:
                texts = (
                    each if type(each) is str else json.dumps(each, ensure_ascii=False) for each in listed
                )
                ways += [
                    quoted(f"{each}\n{CLOSE}") for each in texts if OPEN not in each and CLOSE not in each
                ]
                continue
            strings += [choice] * ("string" in types(choice))
            own = [rest for each in choice if (rest := {k: v for k, v in each.items() if k not in JOINS})]
            for kind in (kind for kind in TYPES[1:] if kind in types(choice)):
                whole = (own[0] if len(own) == 1 else {"allOf": own}) | {"type": kind}
                if not self._rules.fault(whole):
                    ways.append(f"{self._rules.of(whole)} {_END}")
                # Text that starts so would be read as this type, which it might not fit.
                if kind in ("object", "array") or (kind in _STARTS and any(len(each) > 1 for each in own)):
                    taken.add(_STARTS[kind])
        bare = f"{_BARE} & ~/(?:{'|'.join(sorted(taken))}){ANY_TEXT}/" if taken else _BARE
        return ways + [self._string(choice, bare) for choice in strings]

    def _string(self, choice: Choice, bare: str) -> str:
        terms, newline = [bare], r"/\n?/"
        for each in choice:
            if "format" in each and each["format"] not in FORMATS:
                self._refuse(f"the format {each['format']!r:.40}")
            own = {
                "maxLength": f"/(?s:.{{0,{each.get('maxLength')}}})/",
                "minLength": f"/(?s:.{{{each.get('minLength')},}})/",
                "pattern": found_in(each.get("pattern", "")),
                "format": whole_match(FORMATS.get(each.get("format", ""), ANY_TEXT)),
            }
            for keyword in filter(each.__contains__, own):
                if fault(f"start: VALUE\nVALUE: ({' & '.join([*terms, own[keyword]])}) {_END}"):
                    self._refuse(f"the {keyword} {each[keyword]!r:.40}")
                    continue
                terms.append(own[keyword])
                # A newline that is markup must not count as part of the value.
                newline = newline if keyword == "maxLength" else r'"\n"'
        text = self._rules.add(f"({' & '.join(terms)}) {newline} {quoted(CLOSE)}", terminal=True)
        # For a terminal that is not lazy, llguidance tries a shortcut that uses up its limits here.
        self._rules.lines.append(f"{text.lower()}[lazy]: {text}")
        return text.lower()
