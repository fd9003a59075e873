"""A JSON Schema as a rule of a grammar."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.errors import ForerunError

# One line, as json.dumps writes it. Every model knows that form, no run of whitespace can start in it,
# and the punctuation between two values is forced.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# As at OpenAI, only a strict tool is refused for a keyword that cannot be enforced.
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}

# llguidance recurses along references and along an object's properties, and a full stack ends the process.
_MAX_KEYS = 1000
_MAX_NAMES = 5000
_MAX_REFERENCE_LEVELS = 1200


def json_rule(schema: Mapping[str, Any], *, strict: bool) -> str:
    _require_bounded(schema)
    own = schema.get("x-guidance")
    options = _STYLE | ({} if strict else _BEST_EFFORT) | (own if isinstance(own, dict) else {})
    closed = schema if any(_combines(each) for each, _, _ in _objects(schema)) else _closed(schema)
    return f"%json {json.dumps({**closed, 'x-guidance': options})}"


def _objects(value: object, level: int = 1, base: int = 0) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each with its level, and the identity of the object that its references start from."""
    if isinstance(value, dict):
        base = id(value) if any(isinstance(value.get(key), str) for key in ("$id", "id")) else base
        yield value, level, base
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _objects(inner, level + 1, base)


def _require_bounded(schema: Mapping[str, Any]) -> None:
    keys = names = 0
    references: dict[tuple[int, str], int] = {}
    for each, level, base in _objects(schema):
        lists = [
            found for key in ("properties", "required") if isinstance(found := each.get(key), dict | list)
        ]
        keys, names = max([keys, len(each), *map(len, lists)]), names + sum(map(len, lists))
        if isinstance(target := each.get("$ref"), str):
            references[base, target] = max(level, references.get((base, target), 0))
    for count, most, what in (
        (keys, _MAX_KEYS, "keys in one object"),
        (names, _MAX_NAMES, "names under 'properties' and 'required'"),
        (sum(references.values()), _MAX_REFERENCE_LEVELS, "levels of nesting above its different $refs"),
    ):
        if count > most:
            raise ForerunError(f"The schema has {count} {what}, and the limit is {most}; simplify it.")


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it asks, or small models invent them."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "additionalProperties"):
            closed[key] = list(map(_closed, value)) if isinstance(value, list) else _closed(value)
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and listed and isinstance(required, list) and "minProperties" not in schema:
        closed.setdefault("additionalProperties", any(str(name) not in listed for name in required))
    return closed


def _combines(schema: Mapping[str, Any]) -> bool:
    """Whether two schemas speak of one object here, so that closing one would shut out the other."""
    keys = schema.keys()
    return bool(keys & {"allOf", "oneOf"} or (keys & {"properties", "required"} and keys & {"anyOf", "$ref"}))
