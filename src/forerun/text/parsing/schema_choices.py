"""What a JSON Schema allows, with its references followed and its combinations spelled out.

A tool's schema may be anything, so a keyword of the wrong shape counts as absent.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote, urljoin

Schema: TypeAlias = Mapping[str, Any]
Choice: TypeAlias = tuple[Schema, ...]  # all of them hold; their combining keywords are already applied

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")

_HINTS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_MAX_STEPS = 200_000  # the choices can double with each reference


class References:
    """Resolves the references within one schema. Once `steps` is used up, it yields no more choices."""

    def __init__(self, root: Schema) -> None:
        self.steps = _MAX_STEPS
        self._bases: dict[int, str] = {}
        self._named: dict[str, Any] = {"": root}
        pending: list[tuple[Any, str]] = [(root, "")]
        while pending:
            value, base = pending.pop()
            if isinstance(value, dict):
                if isinstance(name := value.get("$id", value.get("id")), str):
                    self._named.setdefault(uri := _joined(base, name), value)
                    base = uri.partition("#")[0]
                if isinstance(anchor := value.get("$anchor"), str):
                    self._named[f"{base}#{anchor}"] = value
                self._bases[id(value)], value = base, list(value.values())
            pending += [(each, base) for each in value] if isinstance(value, list) else ()

    def target(self, schema: Schema) -> Any:
        """What the schema's `$ref` points to, or None."""
        if not isinstance(reference := schema.get("$ref"), str):
            return None
        for uri in (_joined(self._bases.get(id(schema), ""), reference), reference.removesuffix("#")):
            document, pointer, path = uri.partition("#/")
            with suppress(LookupError, TypeError, ValueError):
                found = self._named[document]
                for step in unquote(path).split("/") if pointer else ():
                    key = step.replace("~1", "/").replace("~0", "~")
                    found = found[int(key) if isinstance(found, list) else key]
                return found
        return None

    def choices(self, schemas: Iterable[Any]) -> Iterator[Choice]:
        """The ways to fit all `schemas`, in their order. `oneOf` counts as `anyOf`."""
        pending: list[tuple[Choice, tuple[Any, ...]]] = [((), tuple(schemas))]
        while pending and self.steps > 0:
            held, left = pending.pop()
            self.steps -= 1 + (len(held) + len(left)) // 16
            if not left:
                yield held
            elif isinstance(first := left[0], Mapping) and not any(first is each for each in held):
                one_of = {"anyOf": first["oneOf"]} if "oneOf" in first else None
                more = [self.target(first), *part(first, "allOf", list), one_of]
                rest = (*(each for each in more if each is not None), *left[1:])
                forks = part(first, "anyOf", list) or [True]
                pending += [((*held, first), (fork, *rest)) for fork in reversed(forks)]
                self.steps -= len(forks) * (len(held) + len(rest)) // 16
            elif first is not False:
                pending.append((held, left[1:]))


def _joined(base: str, reference: str) -> str:
    with suppress(ValueError):
        reference = base + reference if reference.startswith("#") else urljoin(base, reference)
    return reference.removesuffix("#")


def part(schema: Schema, key: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(key), kind) else kind()


def required(choice: Choice) -> list[str]:
    return [key for each in choice for key in part(each, "required", list) if isinstance(key, str)]


def declared(choice: Choice) -> list[str]:
    """An object's keys, in order."""
    listed = [key for each in choice for key in part(each, "properties", dict)]
    return list(dict.fromkeys([*listed, *required(choice)]))


def of_key(choice: Choice, key: str) -> list[Any]:
    """The schemas that an object's value under `key` must fit. Any of the patternProperties may apply."""
    found = []
    for each in choice:
        other, by_pattern = each.get("additionalProperties", True), part(each, "patternProperties", dict)
        if by_pattern:
            other = {"anyOf": [*by_pattern.values(), each.get("additionalProperties", False)]}
        found.append(part(each, "properties", dict).get(key, other))
    return [each for each in found if each is not True]


def types(choice: Choice) -> set[str]:
    """Where no `type` is given, the other keywords tell. A value of which nothing is said is a string."""
    named = []
    for each in choice:
        given = part(each, "type", list) or [each.get("type")]
        if known := {name for name in TYPES if name in given}:
            known |= {"integer"} if "number" in known else set()
            named.append(known | {"null"} if each.get("nullable") is True else known)
    if named:
        return set.intersection(*named)
    if any(each.keys() & {"const", "enum"} for each in choice):
        return set(TYPES)
    hinted = {name for name, keys in _HINTS.items() if any(each.keys() & keys for each in choice)}
    return hinted | {"integer"} if "number" in hinted else hinted or {"string"}


def constants(choice: Choice) -> list[Any] | None:
    """All values that it allows, if it lists them."""
    lists = [[each["const"]] for each in choice if "const" in each]
    lists += [each["enum"] for each in choice if isinstance(each.get("enum"), list)]
    if not lists:
        return None
    allowed = types(choice)
    return [value for value in lists[0] if type_of(value) in allowed and all(value in e for e in lists[1:])]


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
    return names.get(type(value), "null")
