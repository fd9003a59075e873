"""The sizes of a schema up to which llguidance's time and stack stay bounded."""

from collections.abc import Iterator, Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.text.grammar.pattern_limits import require_quick_patterns

_CONSTRAINTS = {"properties", "required", "additionalProperties", "items", "prefixItems", "pattern"}

_Placed = tuple[dict[str, Any], int, int]


def _objects(value: object, level: int = 1, base: int = 0) -> Iterator[_Placed]:
    """Each object with its depth, and the identity of the object that its references start from."""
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
    joined = any(joins(each) for each, _, _ in objects)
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
    keys = (each.get("patternProperties") for each, _, _ in objects)
    require_quick_patterns("schema", sorted(patterns.union(*(it for it in keys if isinstance(it, dict)))))


def joins(schema: Mapping[str, Any]) -> bool:
    """Whether one value must fit two schemas here."""
    own = schema.keys() & _CONSTRAINTS
    return "allOf" in schema or bool(own and schema.keys() & {"anyOf", "oneOf", "$ref"})
