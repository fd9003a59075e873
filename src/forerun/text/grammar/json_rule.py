"""A JSON Schema as rules of a grammar."""

import copy
import json
from typing import Any

from forerun.errors import ForerunError
from forerun.text.grammar.matcher import fault, unenforceable
from forerun.text.grammar.patterns import quoted, whole_numbers
from forerun.text.grammar.plain_schema import DEFINITIONS, PlainSchema, Remedy, mapped, within
from forerun.text.grammar.schema_limits import joins, require_bounded
from forerun.text.grammar.schema_numbers import changed_keywords
from forerun.text.parsing.schema_choices import Schema, constants, part, types

# One line, as json.dumps writes it. Every model knows that form, no run of whitespace can start in it,
# and the punctuation between two values is forced.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REMEDIES: tuple[Remedy, ...] = ("exclusive", "any_of", "no_long_numbers", "no_joins")
_MAX_BYTES = 4_000_000  # each rule holds a copy of the definitions that it needs


def json_rules(name: str, schema: Schema, *, strict: bool) -> "JsonRules":
    """Its rules' names start with `name`. Unless it is `strict`, it enforces as much as can be."""
    require_bounded(schema)
    options = dict(part(schema, "x-guidance", dict))
    strict &= not options.pop("lenient", False)
    most = 1 + bool(options.pop("coerce_one_of", False)) if strict else len(_REMEDIES)
    errors = []
    for count in range(most + 1):
        plain = PlainSchema(schema, strict=strict, remedies={*_REMEDIES[:count]})
        rules = JsonRules(name, plain, options, strict=strict)
        if (error := rules.fault(rules.root)) is None:
            return rules
        errors.append(error)
    if strict:
        raise errors[0]
    return JsonRules(name, PlainSchema({"type": schema.get("type")}, strict=False), {}, strict=False)


class JsonRules:
    """llguidance compiles the schema. Only the path to a number that it would change gets our own rules."""

    def __init__(self, name: str, plain: PlainSchema, options: Schema, *, strict: bool) -> None:
        self.name, self.strict = name, strict
        self.lines: list[str] = []
        schemas = [each for top in (plain.root, *plain.definitions.values()) for each in within(top)]
        # Closing one of two schemas for the same object would shut out the other.
        joined = any(joins(each) or "oneOf" in each for each in schemas)
        self.root = plain.root if joined else _closed(plain.root)
        self.definitions = {key: each if joined else _closed(each) for key, each in plain.definitions.items()}
        self._options = _STYLE | dict(options)
        self._any_changed = any(map(changed_keywords, schemas))
        self._named: dict[str, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._bytes = 0

    def add(self, body: str, *, terminal: bool = False) -> str:
        """Gives the new rule's name."""
        name = f"{self.name.upper() if terminal else self.name}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def of(self, schema: Any) -> str:
        """The name of the rule for the root, or for a schema made of its parts."""
        name = self._promised(schema)
        while self._pending:
            rule, each = self._pending.pop()
            self.lines.append(f"{rule}: {self._body(each)}")
        return name

    def fault(self, schema: Any) -> ForerunError | None:
        """Why `of` would give no rule that compiles."""
        trial = copy.copy(self)
        trial.lines, trial._named, trial._pending = [], {}, []
        try:
            cause = fault("\n".join([f"start: {trial.of(schema)}", *trial.lines]))
        except ForerunError as error:
            return error
        return unenforceable(cause) if cause else None

    def _promised(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._named:
            self._named[key] = f"{self.name}_json{len(self._named)}"
            self._pending.append((self._named[key], schema))
        return self._named[key]

    def _body(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {} if schema else {"anyOf": [False]}
        used, reached = {}, list(within(schema))
        for each in reached:  # which grows
            if "$ref" in each and (key := each["$ref"].removeprefix(DEFINITIONS)) not in used:
                used[key] = self.definitions[each["$ref"]]
                reached += within(used[key])
        text = json.dumps({**schema, "$defs": used, "x-guidance": self._options})
        self._bytes += len(text)
        if self._bytes > _MAX_BYTES:
            raise unenforceable(f"with a copy of each $ref that it needs, it has over {_MAX_BYTES:,} bytes")
        changed = [
            (key, each[key]) for each in reached if self._any_changed for key in changed_keywords(each)
        ]
        if not changed:
            return f"%json {text}"
        if not (ways := self._spelled_out(schema)):
            key, value = changed[0]
            raise unenforceable(f"the {key} {value!r:.60} has too many digits for the keywords around it")
        return " | ".join(ways)

    def _spelled_out(self, schema: Schema) -> list[str]:
        """The alternatives, or none for a combination of keywords that only llguidance knows."""
        keys, kinds = schema.keys() - {"type", "format"}, types((schema,))
        if keys <= {"const", "enum"}:
            return [quoted(json.dumps(value, ensure_ascii=False)) for value in constants((schema,)) or ()]
        if len(schema) == 1 and "$ref" in schema:
            return [self._promised(self.definitions[schema["$ref"]])]
        if len(schema) == 1 and ("anyOf" in schema or len(schema.get("allOf", ())) == 1):
            return [self._promised(each) for each in next(iter(schema.values())) if each is not False]
        null, kinds = ['"null"'] * ("null" in kinds), kinds - {"null"}
        if kinds == {"integer"} and keys <= {"minimum", "maximum"}:
            spans = whole_numbers(schema.get("minimum"), schema.get("maximum"))
            return [self.add(span, terminal=True) for span in spans] + null
        counted = all(type(schema[key]) is int for key in keys & {"minItems", "maxItems"})
        if (
            kinds == {"array"}
            and keys <= {"items", "minItems", "maxItems"}
            and counted
            and schema.get("maxItems") != 0
        ):
            item, least = self._promised(schema["items"]), schema.get("minItems", 0)
            counts = f"{max(least - 1, 0)},{schema['maxItems'] - 1 if 'maxItems' in schema else ''}"
            more = "" if counts == "0,0" else f'(", " {item}){{{counts}}}'
            return [f'"[" ({item} {more}){"?" * (not least)} "]"', *null]
        if kinds == {"object"} and keys <= {"properties", "required", "additionalProperties"}:
            return [*members, *null] if (members := self._members(schema)) else []
        return []

    def _members(self, schema: Schema) -> list[str]:
        listed = {key: each for key, each in schema.get("properties", {}).items() if each is not False}
        needed = {*map(str, part(schema, "required", list))}
        others = schema.get("additionalProperties", False)
        if not needed <= listed.keys() or (listed and others is not False):
            return []
        if not listed:
            member = f'{self._promised({"type": "string"})} ": " {self._promised(others)}'
            return [f'"{{" ({member} (", " {member})*)? "}}"']
        ways, rest = ['"}"'], '"}"'
        for key, each in reversed(listed.items()):
            member = f'{quoted(json.dumps(key, ensure_ascii=False))} ": " {self._promised(each)}'
            ways = [f"{member} {rest}", *(() if key in needed else ways)]
            rest = self.add(f'(", " {member}){"?" * (key not in needed)} {rest}')
        return [f'"{{" ({" | ".join(ways)})']


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it asks, or small models invent them."""
    if not isinstance(schema, dict):
        return schema
    closed = mapped(schema, _closed)
    if (listed := schema.get("properties")) and "minProperties" not in schema:
        required = part(schema, "required", list)
        closed.setdefault("additionalProperties", any(str(name) not in listed for name in required))
    return closed
