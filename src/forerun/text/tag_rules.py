"""A tool's arguments as rules of a grammar, where each stands in a tag: a string bare, the rest as JSON."""

import json
from collections.abc import Mapping, Set
from typing import Any

from forerun.errors import ForerunError
from forerun.text.call_syntax import CallSyntax
from forerun.text.json_rule import json_rule, quoted, require_bounded
from forerun.text.tag_values import alternatives

_OPEN, _CLOSE = "<parameter={}>\n", "</parameter>"
_DEFINITIONS = ("$defs", "definitions")
# Each such parameter's rule holds a copy of the definitions.
_MAX_REFERRING = 32

# The keywords that constrain a value and that these rules do not apply.
_OF_OBJECTS = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "dependentRequired"),
    *("dependentSchemas", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
}
_OF_STRINGS = {"pattern", "format", "minLength", "not", "if", "allOf"}


def takes_tags(syntax: CallSyntax) -> bool:
    """Whether what these rules write would be read back."""
    return syntax.calls(f"{_OPEN.format('a')}b\n{_CLOSE}", {"name": "f"}, {}) == [("f", '{"a": "b"}')]


def tag_rules(rule: str, schema: Mapping[str, Any], *, strict: bool) -> list[str]:
    require_bounded(schema)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise ForerunError(
            "A tool's 'properties' must be an object, and its 'required' a list; correct them."
        )
    if strict:
        _refuse(schema.keys() & _OF_OBJECTS)
    if (referring := sum(map(_refers, properties.values()))) > _MAX_REFERRING:
        raise ForerunError(
            f"A tool has {referring} parameters with a $ref, and this model's limit is {_MAX_REFERRING}; "
            "simplify it."
        )
    properties = properties | {str(key): {} for key in required if str(key) not in properties}
    tags, rules = [], []
    for index, (key, part) in enumerate(properties.items()):
        value = f"{rule}_{index}"
        tags.append(f'({quoted(_OPEN.format(key))} {value} "\\n"){"" if key in required else "?"}')
        rules += _value(value, part, schema, strict)
    if not properties and schema.get("additionalProperties") is not False:
        tags.append(f'(/{_OPEN.format("[^>]+").strip()}/ "\\n" {rule}_any "\\n")*')
        rules += _value(f"{rule}_any", {}, schema, strict)
    return [f'{rule}: "\\n" {" ".join(tags)}', *rules]


def _value(rule: str, part: Any, root: Mapping[str, Any], strict: bool) -> list[str]:
    """The value with its closing tag."""
    options, close = list(alternatives(part, root)), f"\n{_CLOSE}"
    free = [each for each in options if "const" not in each]
    if strings := [each for each in free if each["type"] == "string"]:
        if strict:
            _refuse(
                {key for each in [*strings, part] if isinstance(each, dict) for key in each} & _OF_STRINGS
            )
        lengths = [each.get("maxLength", -1) for each in strings]
        most = max(lengths) if all(type(each) is int and each >= 0 for each in lengths) else ""
        return [f"{rule}[lazy]: /(?s:.{{0,{most}}})\\n?/ {quoted(_CLOSE)}"]
    words = [each["const"] for each in options if "const" in each and each["type"] == "string"]
    choices = [quoted(word + close) for word in words]
    if words and len(words) == len(options):
        return [f"{rule}: {' | '.join(choices)}"]
    rest = {"anyOf": [each for each in options if each["type"] != "string"]} if words else part
    definitions = {key: root[key] for key in _DEFINITIONS if key in root and _refers(part)}
    return [
        f"{rule}: {' | '.join([*choices, f'{rule}_json {quoted(close)}'])}",
        f"{rule}_json: {json_rule(rest | definitions, strict=strict)}",
    ]


def _refers(part: object) -> bool:
    return '"$ref"' in json.dumps(part)


def _refuse(keywords: Set[str]) -> None:
    if keywords:
        raise ForerunError(
            f"This model writes a tool's arguments in tags, where {min(keywords)!r} cannot be enforced; "
            "drop that keyword, or the tool's strict."
        )
