"""Markup has no types, so a tool's schema tells whether 7 is a number."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number",
    list: "array", dict: "object", type(None): "null",
}  # fmt: skip


def alternatives(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """What a value may be, as schemas with one `type` each. One that says nothing takes a string."""
    pending: list[Any] = [schema]
    followed = set()
    while pending:
        match pending.pop():
            case {"const": value}:
                yield {"type": _TYPES[type(value)], "const": value}
            case {"enum": [*values]}:
                pending += [{"const": value} for value in values]
            case {"type": "null"}:
                pending.append({"const": None})
            case {"type": [*types], **rest}:
                pending += [{"type": each, **rest} for each in types if isinstance(each, str)]
            case {"type": str()} as whole:
                yield whole
            case {"$ref": str(reference)}:
                if reference not in followed:
                    followed.add(reference)
                    with suppress(KeyError, TypeError):
                        pending.append(reduce(lambda part, key: part[key], reference.split("/")[1:], root))
            case {"anyOf": [*parts]} | {"oneOf": [*parts]} | {"allOf": [*parts]}:
                pending += parts
            case dict() as whole:
                yield {**whole, "type": "object" if "properties" in whole else "string"}
            case _:
                yield {"type": "string"}


def typed(value: object, key: str, parameters: Mapping[str, Any]) -> object:
    if not isinstance(value, str):
        return value
    types = [each["type"] for each in alternatives(parameters.get("properties", {}).get(key), parameters)]
    with suppress(ValueError):
        parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        if "string" not in types or (not isinstance(parsed, str) and _TYPES[type(parsed)] in types):
            return parsed
    return value
