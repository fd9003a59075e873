"""A JSON Schema as a rule of a grammar, and a text as its literal."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.errors import ForerunError

# One line, as json.dumps writes it. Every model knows that form, no run of whitespace can start in it,
# and the punctuation between two values is forced.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# As at OpenAI, only a strict tool is refused for a keyword that cannot be enforced.
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}

_CONSTRAINTS = {"properties", "required", "additionalProperties", "items", "prefixItems", "pattern"}

_Placed = tuple[dict[str, Any], int, int]


def quoted(text: str) -> str:
    """Lark has no empty literal."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def json_rule(schema: Mapping[str, Any], *, strict: bool) -> str:
    require_bounded(schema)
    own = schema.get("x-guidance")
    options = _STYLE | ({} if strict else _BEST_EFFORT) | (own if isinstance(own, dict) else {})
    # Closing one of two schemas for the same object would shut out the other.
    joined = any(_joins(each) or "oneOf" in each for each, _, _ in _objects(schema))
    closed = schema if joined else _closed(schema)
    return f"%json {json.dumps({**closed, 'x-guidance': options})}"


def _objects(value: object, level: int = 1, base: int = 0) -> Iterator[_Placed]:
    """Each with its level, and the identity of the object that its references start from."""
    if isinstance(value, dict):
        base = id(value) if any(isinstance(value.get(key), str) for key in ("$id", "id")) else base
        yield value, level, base
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _objects(inner, level + 1, base)


def require_bounded(schema: Mapping[str, Any]) -> None:
    objects = list(_objects(schema))

    def sizes(*keys: str) -> list[int]:
        found = (each.get(key) for each, _, _ in objects for key in keys)
        return [len(value) for value in found if isinstance(value, dict | list)]

    names = sizes("properties", "required")
    by_level = sorted(objects, key=lambda placed: placed[1])
    deepest = {(base, str(each["$ref"])): level for each, level, base in by_level if "$ref" in each}
    patterns = {each["pattern"] for each, _, _ in objects if isinstance(each.get("pattern"), str)}
    joined = any(_joins(each) for each, _, _ in objects)
    # llguidance recurses along properties and references, where a full stack would end the process.
    # Its time doubles with each pattern that one string must match.
    for count, most, what in (
        (max(names + [len(each) for each, _, _ in objects]), 1000, "keys in one object"),
        (sum(names), 5000, "names under 'properties' and 'required'"),
        (sum(deepest.values()), 1200, "levels of nesting above its different $refs"),
        (sum(sizes("patternProperties")), 100, "patternProperties"),
        (len(patterns) * joined, 18, "different patterns beside allOf or its like"),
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


def _joins(schema: Mapping[str, Any]) -> bool:
    """Whether one value must fit two schemas here."""
    own = schema.keys() & _CONSTRAINTS
    return "allOf" in schema or bool(own and schema.keys() & {"anyOf", "oneOf", "$ref"})
