"""A JSON Schema with only the keywords that a grammar enforces, and all its references into one `$defs`."""

import json
from collections.abc import Callable, Iterator, Set
from functools import lru_cache
from itertools import islice, permutations
from typing import Any, Literal, TypeAlias

from forerun.text.grammar.matcher import fault, unenforceable
from forerun.text.grammar.patterns import without_lookarounds
from forerun.text.grammar.schema_numbers import LOWER, UPPER, changed_keywords, with_exact_bounds
from forerun.text.parsing.schema_choices import (
    References,
    Schema,
    constants,
    declared,
    of_key,
    part,
    required,
    types,
)

# "exclusive" narrows a schema, and the others widen it.
Remedy: TypeAlias = Literal["exclusive", "any_of", "no_long_numbers", "no_joins"]

DEFINITIONS = "#/$defs/"
JOINS = ("$ref", "allOf", "anyOf", "oneOf")

_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("items", "additionalProperties"), dict | bool),
    **dict.fromkeys(("prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# Of two that clash in a lenient schema, the earlier one holds.
_OWN = ("type", "const", "enum", "required", *LOWER, *UPPER, *_COUNTS, "pattern", "format", "multipleOf")
# The keywords that no grammar enforces, each with the values that ask for nothing.
_BEYOND: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "not": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("then", "else", "unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("contains", "$dynamicRef", "$recursiveRef"), ()),
}
_UNREACHABLE = 2**31  # no reply is this long


def mapped(schema: Schema, change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy in which each direct subschema is changed."""
    found = dict(schema)
    for key in _SHAPES.keys() & schema.keys():
        if _SHAPES[key] is dict:
            found[key] = {name: change(each) for name, each in schema[key].items()}
        else:
            found[key] = list(map(change, schema[key])) if _SHAPES[key] is list else change(schema[key])
    return found


def within(schema: Any) -> Iterator[Schema]:
    """The schema and all its subschemas, with no reference followed."""
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), dict):
            yield each
            mapped(each, pending.append)


class PlainSchema:
    """What cannot be enforced is refused by name if it is `strict`, and is otherwise left out."""

    def __init__(self, schema: Schema, *, strict: bool, remedies: Set[Remedy] = frozenset()) -> None:
        self._references, self._strict, self._remedies = References(schema), strict, remedies
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []
        self.root = self._plain(schema)
        # The list grows while it is read.
        self.definitions = {self._names[id(target)]: self._plain(target) for target in self._targets}
        self._cut_endless_references()

    def _refuse(self, cause: str) -> None:
        if self._strict:
            raise unenforceable(cause)

    def _plain(self, given: Any) -> Any:
        if not isinstance(given, dict):
            if not isinstance(given, bool):
                self._refuse(f"{given!r:.40} stands where a schema belongs")
            return given is not False
        if given.get("not") in (True, {}):
            return False
        schema = _respelled(given)
        for key, harmless in _BEYOND.items():
            if key in schema and schema[key] not in harmless:
                self._refuse(f"no grammar keeps to {key!r}")
        for key in [key for key, shape in _SHAPES.items() if not isinstance(schema.get(key, None), shape)]:
            if schema.pop(key, None) is not None:
                self._refuse(f"{key!r} must be {'a list' if _SHAPES[key] is list else 'an object'}")
        schema = with_exact_bounds(
            {key: value for key, value in schema.items() if key in _OWN or key in _SHAPES}
        )
        schema = mapped(self._remedied(schema), self._plain)
        if "oneOf" in schema and "exclusive" in self._remedies:
            schema = self._exclusive(schema, given["oneOf"])
        if "oneOf" in schema and "any_of" in self._remedies:
            schema = _as_any_of(schema, schema["oneOf"])
        if "$ref" in given and not ("no_joins" in self._remedies and schema):
            schema |= self._reference(given)
        return self._feasible(schema)

    def _remedied(self, schema: dict[str, Any]) -> dict[str, Any]:
        dropped = changed_keywords(schema) if "no_long_numbers" in self._remedies else []
        if "no_joins" in self._remedies and (len(schema) > 1 or len(schema.get("allOf", ())) > 1):
            dropped += JOINS
        return {key: value for key, value in schema.items() if key not in dropped}

    def _reference(self, schema: Schema) -> dict[str, str]:
        if (target := self._references.target(schema)) is None:
            self._refuse(f"the $ref {schema['$ref']!r:.80} leads to nothing within it")
            return {}
        if id(target) not in self._names:
            self._names[id(target)] = f"{DEFINITIONS}{len(self._targets)}"
            self._targets.append(target)
        return {"$ref": self._names[id(target)]}

    def _exclusive(self, schema: dict[str, Any], given: list[Any]) -> dict[str, Any]:
        """An object fits only one branch if it lacks a key that each other branch requires."""
        ways = [list(islice(self._references.choices([branch]), 2)) for branch in given]
        if len(ways) > 64 or any(len(each) != 1 or "object" not in types(each[0]) for each in ways):
            return schema
        lacking: list[dict[str, bool]] = [{} for _ in ways]
        for (index, [own]), (_, [other]) in permutations(enumerate(ways), 2):
            keys = [key for key in required(other) if key not in required(own)]
            if not keys:
                return schema
            lacking[index][min(keys, key=declared(own).__contains__)] = False
        narrowed = [
            {"type": "object", "allOf": [branch, {"properties": keys}]}
            for branch, keys in zip(schema["oneOf"], lacking, strict=True)
        ]
        return _as_any_of(schema, narrowed)

    def _feasible(self, schema: dict[str, Any]) -> dict[str, Any]:
        """llguidance itself tells which patterns, formats and bounds it can keep to."""
        if self._strict:
            # The whole grammar shows every other fault as soon as it is compiled.
            if "multipleOf" in schema and (cause := _fault(schema)) and "Unsatisfiable" not in cause:
                self._refuse(f"no grammar keeps to multipleOf {schema['multipleOf']!r:.40} here")
            return schema
        if not _fault(schema):
            return schema
        kept = {key: value for key, value in schema.items() if key not in (*_OWN, "patternProperties")}
        for key in (key for key in (*_OWN, "patternProperties") if key in schema):
            values = [schema[key]]
            values += [without_lookarounds(values[0])] if key == "pattern" and type(values[0]) is str else []
            kept |= next(({key: value} for value in values if not _fault(kept | {key: value})), {})
        if "patternProperties" in schema.keys() - kept.keys():
            kept["additionalProperties"] = True
        return kept

    def _cut_endless_references(self) -> None:
        """Removes each $ref to a value that must contain itself, which a reply could never finish."""
        ending: set[str] = set()
        grown, unfollowed = True, References({})
        while grown:
            grown = False
            for name, schema in reversed(self.definitions.items()):
                if name not in ending and _can_end([schema], ending, unfollowed):
                    ending.add(name)
                    grown = True
        if len(ending) == len(self.definitions):
            return
        if hopeless := not _can_end([self.root], ending, unfollowed):
            self._refuse("a $ref that it requires leads to no value, or to an endless one")

        def cut(schema: Any) -> Any:
            if not isinstance(schema, dict):
                return schema
            if "$ref" not in schema or schema["$ref"] in ending:
                return mapped(schema, cut)
            return hopeless and mapped({key: each for key, each in schema.items() if key != "$ref"}, cut)

        self.root = self.root if hopeless else cut(self.root)
        self.definitions = {name: cut(each) for name, each in self.definitions.items()}


def _respelled(given: Schema) -> dict[str, Any]:
    """Other ways to say the same, as older drafts and some generators have them."""
    schema = dict(given)
    for key in _COUNTS:
        if type(schema.get(key)) in (int, float) and not schema[key] % 1:
            schema[key] = int(schema[key])
            if key.startswith("max") and schema[key] >= _UNREACHABLE:
                del schema[key]
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if "if" not in schema:
        schema |= {"then": True, "else": True}
    if schema.get("maxItems") in (0, 1):
        schema["uniqueItems"] = False
    names = {
        k: v for k, v in part(schema, "propertyNames", dict).items() if k in _OWN or k in (*JOINS, *_BEYOND)
    }
    if names.pop("type", "string") == "string" and isinstance(schema.get("propertyNames"), dict):
        value, listed = schema.get("additionalProperties", True), constants((names,))
        alone = len(names) == 1 and not schema.keys() & {"properties", "patternProperties"}
        if alone and listed is not None:
            keys = [key for key in listed if isinstance(key, str)]
            schema |= {"properties": dict.fromkeys(keys, value), "additionalProperties": False}
        elif alone and isinstance(names.get("pattern"), str):
            schema |= {"patternProperties": {names["pattern"]: value}, "additionalProperties": False}
        elif names:
            return schema
        del schema["propertyNames"]
    return schema


def _as_any_of(schema: Schema, branches: list[Any]) -> dict[str, Any]:
    rest = {key: value for key, value in schema.items() if key != "oneOf"}
    if "anyOf" in rest:
        return rest | {"allOf": [*rest.get("allOf", ()), {"anyOf": branches}]}
    return rest | {"anyOf": branches}


def _fault(schema: Schema) -> str | None:
    """Why llguidance rejects the schema's own keywords, whatever its subschemas are."""
    left_out = (*JOINS, *changed_keywords(schema))
    own = {key: value for key, value in schema.items() if key not in left_out}
    text = json.dumps(mapped(own, lambda each: each is not False))
    steps = 4 if "multipleOf" in own else 0
    return (_cached_fault if len(text) < 1000 else fault)(f"start: %json {text}", steps)


_cached_fault = lru_cache(maxsize=1024)(fault)


def _can_end(schemas: list[Any], ending: Set[str], references: References) -> bool:
    for choice in references.choices(schemas):
        if not all(each["$ref"] in ending for each in choice if "$ref" in each):
            continue
        allowed = types(choice) if any("type" in each for each in choice) else set()
        inner = {
            "object": [of_key(choice, key) for key in required(choice)],
            "array": [[item] for each in choice for item in _required_items(each)],
        }
        if not allowed or any(
            all(_can_end(e, ending, references) for e in inner.get(name, ())) for name in allowed
        ):
            return True
    return references.steps <= 0


def _required_items(schema: Schema) -> list[Any]:
    return [*schema.get("prefixItems", ()), schema.get("items", True)][: part(schema, "minItems", int)]
