"""What the grammar of a schema takes, as an answer and as a tool's arguments in JSON, tags and Python."""

import json
import random

import jsonschema
import numpy as np
import pytest
from support.writers import WRITERS, qwen

from forerun import ForerunError
from forerun.text.grammar.lark import lark
from forerun.text.grammar.matcher import Grammar, Vocabulary
from forerun.text.grammar.wanted import Wanted
from forerun.text.parsing.reply_parser import ReplyParser
from forerun.text.parsing.reply_parts import ReplyParts

END = 2
WHOLE, NUMBER, TEXT = {"type": "integer"}, {"type": "number"}, {"type": "string"}
LONG = 1234567890123456789
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"
ENDLESS = {"type": "object", "properties": {"v": {"$ref": "#/$defs/endless"}}, "required": ["v"]}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Enforced:
    """One schema of an object, where it stands in a reply."""

    def __init__(self, tokenizer, vocabulary, place, schema, strict):
        self._tokenizer, self._writer, self._schema = tokenizer, WRITERS.get(place), schema
        self._form = (self._writer or WRITERS["hermes"]).form
        answer = schema if strict else schema | {"x-guidance": {"lenient": True}}
        functions = [{"name": "f", "parameters": schema, "strict": strict}]
        wanted = Wanted(*((None, functions) if self._writer else (answer, [])), False, False, None)
        self._grammar = Grammar(vocabulary, lark(wanted, self._form, set()))

    def takes(self, value):
        text = self._writer.write([("f", value)]) if self._writer else json.dumps(value)
        # In tags, a grammar spells these as JSON does.
        text = text.replace("\nNone\n", "\nnull\n").replace("\nTrue\n", "\ntrue\n")
        mask = self._grammar.allowed(self._tokenizer.encode(text, add_special_tokens=False))
        return mask is not None and bool(mask[END]) and json.dumps(self.read(text)) == json.dumps(value)

    def read(self, text):
        if not self._writer:
            return json.loads(text)
        parser = ReplyParser(self._form, ReplyParts({"f": self._schema}))
        parser.push(text, final=True)
        return json.loads(parser.parts.whole.tool_calls[0]["function"]["arguments"])

    def walk(self, rng):
        reply = []
        while not (mask := self._grammar.allowed(reply))[END]:
            reply.append(rng.choice(np.flatnonzero(mask).tolist()))
        return self.read(self._tokenizer.decode(reply, skip_special_tokens=False))


@pytest.fixture(scope="module", params=["answer", "hermes", "qwen's tags", "lfm2"])
def enforce(request, byte_level):
    vocabulary = Vocabulary(byte_level, len(byte_level.vocabulary()), {END}, frozenset())
    return lambda schema, strict=True: Enforced(byte_level, vocabulary, request.param, schema, strict)


def verdicts(enforced, good, bad):
    return [value for value in (*good, *bad) if enforced.takes({"v": value})]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"const": LONG}, [LONG], [1234567890123456768]),
        ({"enum": [LONG, "a", 0.9238795325112867]}, [LONG, "a", 0.9238795325112867], [0.9238795325112868]),
        ({"type": "array", "items": record(id={"const": -LONG})}, [[], [{"id": -LONG}] * 2], [[{"id": 1}]]),
        (
            WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1},
            [-(2**63), 0, 2**63 - 1],
            [2**63, -(2**63) - 1],
        ),
        (WHOLE | {"exclusiveMinimum": 2**53, "maximum": 2**53 + 1}, [2**53 + 1], [2**53, 2**53 + 2]),
        ({"anyOf": [WHOLE | {"maximum": -(10**20)}, {"type": "null"}]}, [-(10**21), None], [1 - 10**20, 0]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, [0.25], [0]),
        (NUMBER | {"minimum": 1.5, "exclusiveMaximum": 2}, [1.75], [2]),
        (TEXT | {"maxLength": 5.0}, ["abcde"], ["abcdef"]),
        (TEXT | {"minLength": 2, "maxLength": 2**53}, ["ab"], ["a"]),
        (TEXT | {"pattern": r"^\d\d$|x/"}, ["12", "ax/b"], ["123", "1"]),
        (TEXT | {"format": "ipv6"}, ["::1", "1:2:3:4:5::a"], ["1::2::3"]),
        (TEXT | {"format": "duration"}, ["P1DT2H"], ["P", "P1D1Y"]),
        (TEXT | {"format": "date"}, ["2024-02-28"], ["2024-02-30", "today"]),
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}, [{"a": 1}], [{"a": "b"}]),
        ({"type": "object", "propertyNames": TEXT | {"enum": ["a"]}}, [{"a": 1}], [{"b": 1}]),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"anyOf": [{"not": {}}, WHOLE]}, [1], [1.5]),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {"description": "?"}]}, [1], ["a"]),
        ({"anyOf": [{"$ref": "#named"}, {"$ref": "#"}]}, [1, {"v": 1}], [{"v": "a"}]),
        ({"type": ["string", "integer"], "maximum": 5}, [5, "many"], [6]),
    ],
)
def test_a_schema_is_enforced_as_it_is_written(enforce, strict, schema, good, bad):
    definitions = {"a/b": WHOLE | {"$anchor": "named"}}
    assert verdicts(enforce(record(v=schema) | {"$defs": definitions}, strict), good, bad) == good


@pytest.mark.parametrize(
    ("schema", "cause", "good", "bad"),
    [
        (TEXT | {"pattern": EMAIL}, "regex", ["a@b.cd"], ["nobody"]),
        (TEXT | {"pattern": r"^(a)\1$", "maxLength": 2}, "regex", ["ab"], ["abc"]),
        (TEXT | {"format": "colour", "maxLength": 3}, "colour", ["red"], ["green"]),
        ({"type": "array", "uniqueItems": True, "items": WHOLE}, "uniqueItems", [[1, 1]], [["a"]]),
        (NUMBER | {"minimum": 0, "maximum": 3.4e38}, "range", [7.5], [-1]),
        (WHOLE | {"multipleOf": 86400, "minimum": 1, "maximum": 10**9}, "multipleOf", [86400], [0]),
        (WHOLE | {"multipleOf": 2, "minimum": 0, "maximum": 2**63 - 1}, "too many digits", [4], [3, -2]),
        ({"oneOf": [WHOLE, NUMBER]}, "oneOf", [1.5], [[]]),
        (record(a=WHOLE) | {"if": {}, "then": {"required": ["b"]}}, "then", [{"a": 1}], [{}]),
        (
            record(a=WHOLE, b=WHOLE) | {"required": [], "minProperties": 2},
            "min/maxProperties",
            [{"a": 1}],
            [{"a": ""}],
        ),
        (record(a={"type": "float"}, b=WHOLE), "float", [{"a": 1.5, "b": 1}], [{"a": 1.5}]),
        (record(a={"$ref": "#/gone"}, b=WHOLE), "gone", [{"a": 1, "b": 1}], [{"a": 1}]),
        ({"$ref": "#/$defs/endless"}, "endless", [{"v": 1}], [{}]),
    ],
)
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(enforce, schema, cause, good, bad):
    schema = record(v=schema) | {"$defs": {"endless": ENDLESS}}
    with pytest.raises(ForerunError, match=cause):
        enforce(schema)
    assert verdicts(enforce(schema, strict=False), good, bad) == good


DIGIT, WORD = WHOLE | {"minimum": 0, "maximum": 9}, {"enum": ["5", "x"]}
BY_KEY, BY_KIND = (
    [record(n=DIGIT), record(s=WORD)],
    [
        record(kind={"const": kind}, n=value) | {"additionalProperties": False}
        for kind, value in (("word", WORD), ("digit", DIGIT))
    ],
)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": BY_KEY}, [{"n": 5}, {"s": "5"}], [{}, {"n": 5, "s": "x"}]),
        ({"anyOf": BY_KEY}, [{"n": 5}, {"s": "5"}], [{}, {"n": "x"}]),
        ({"allOf": BY_KEY}, [{"n": 5, "s": "5"}], [{"n": 5}]),
        ({"oneOf": BY_KIND}, [{"kind": "digit", "n": 5}, {"kind": "word", "n": "5"}], [{"kind": "word"}]),
        ({"$ref": "#/$defs/a", "$defs": {"a": record(n=DIGIT)}}, [{"n": 5}], [{}]),
        (record(n=DIGIT, m={"$ref": "#/properties/n"}), [{"n": 5, "m": 5}], [{"n": 5, "m": 50}]),
        ({"type": "object", "additionalProperties": DIGIT}, [{"n": 5}], [{"n": "x"}]),
    ],
)
def test_parameters_under_a_combination_are_typed_and_enforced(enforce, schema, good, bad):
    assert list(filter(enforce(schema).takes, [*good, *bad])) == good


@pytest.mark.parametrize(
    "dead_end",
    [
        {"$ref": "#/$defs/endless"},
        {"$ref": "#/$defs/none"},
        {"$ref": "#/properties/dead"},
        {"type": "array", "items": {"$ref": "#/properties/dead"}, "minItems": 1},
        {"allOf": [WHOLE, {"type": "array"}]},
        {"enum": []},
        False,
    ],
)
def test_no_way_into_a_schema_is_a_dead_end(enforce, dead_end):
    schema = record(dead=dead_end, n=DIGIT) | {"required": ["n"], "additionalProperties": False}
    enforced, rng = enforce(schema | {"$defs": {"endless": ENDLESS, "none": False}}), random.Random(1)
    for _ in range(6):
        jsonschema.validate(enforced.walk(rng), record(n=DIGIT) | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (NUMBER, "0.12345678901234567890123", "0.12345678901234567890123"),
        (NUMBER, "1e999", "1e999"),
        (NUMBER, "NaN", '"NaN"'),
        ({"type": ["string", "number"]}, "5", "5"),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"type": "array"}, "['a', True]", '["a", true]'),
        ({"type": "object"}, '{"a": 1, "a": 2}', json.dumps('{"a": 1, "a": 2}')),
        ({"items": WHOLE}, '["</parameter><parameter=w>"]', '["</parameter><parameter=w>"]'),
    ],
)
def test_a_tags_value_is_never_rounded_or_guessed(schema, text, value):
    parser = ReplyParser(WRITERS["qwen's tags"].form, ReplyParts({"f": record(v=schema)}))
    [call] = parser.push(qwen("f", {"v": text}), final=True).tool_calls
    assert call["function"]["arguments"] == f'{{"v": {value}}}'


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"const": LONG}, "minItems": "1"},
        {"type": "array", "items": {"const": LONG}, "maxItems": None},
        record(a={"const": LONG}) | {"required": [["a"]]},
    ],
)
def test_a_malformed_keyword_beside_a_long_number_is_refused(enforce, schema):
    with pytest.raises(ForerunError):
        enforce(record(v=schema), True)
