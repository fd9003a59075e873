"""The numbers of a schema that llguidance would change, since it reads each as a float, and not exactly."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from forerun.text.parsing.schema_choices import Schema, types

LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LARGEST = 1e308
_DIGITS, _POWER = 15, 22  # up to these, one exact product or quotient gives the float


def is_changed(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(is_changed, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float) and not value.is_integer():
        _, digits, power = Decimal(repr(value)).as_tuple()
        return len(digits) > _DIGITS or int(power) < -_POWER
    return isinstance(value, int | float) and abs(value) > 2**53


def changed_keywords(schema: Schema) -> list[str]:
    """The keywords whose numbers llguidance would change, in a schema `with_exact_bounds`."""
    bounds = (*LOWER, *UPPER) if _is_whole(schema) else ()
    return [key for key in ("const", "enum", *bounds) if is_changed(schema.get(key))]


def with_exact_bounds(schema: Schema) -> dict[str, Any]:
    """With bounds that llguidance keeps to, or that are whole and inclusive. None of them is wider."""
    found = dict(schema)
    for sign, (inclusive, exclusive) in ((1, LOWER), (-1, UPPER)):
        # Draft 4 has a flag beside the bound.
        if isinstance(found.get(exclusive), bool) and found.pop(exclusive) and inclusive in found:
            found[exclusive] = found.pop(inclusive)
        bounds = {key: found[key] for key in (inclusive, exclusive) if type(found.get(key)) in (int, float)}
        if bounds and _is_whole(schema):
            found.pop(exclusive, None)
            found[inclusive] = sign * max(
                math.floor(sign * bound) + 1 if key == exclusive else math.ceil(sign * bound)
                for key, bound in bounds.items()
            )
        else:
            inward = Context(_DIGITS, ROUND_CEILING if sign > 0 else ROUND_FLOOR)
            rounded = {key: float(inward.create_decimal(repr(bound))) for key, bound in bounds.items()}
            found |= {
                key: max(-_LARGEST, min(bound, _LARGEST))
                for key, bound in rounded.items()
                if is_changed(bounds[key])
            }
    return _without_whole_ends(found)


def _without_whole_ends(schema: dict[str, Any]) -> dict[str, Any]:
    """Of a range shorter than 1, llguidance lets a whole end through even if it is exclusive."""
    for sign, (inclusive, exclusive), others in ((1, LOWER, UPPER), (-1, UPPER, LOWER)):
        numbers = {key: value for key, value in schema.items() if type(value) in (int, float)}
        for other in others if exclusive in numbers and not numbers[exclusive] % 1 else ():
            if other in numbers and 0 < (width := sign * (numbers[other] - numbers[exclusive])) < 1:
                places = 6 - math.floor(math.log10(width))
                inside = round(schema.pop(exclusive) + sign * 10.0**-places, places)
                schema[inclusive] = sign * max(sign * inside, sign * numbers.get(inclusive, inside))
                break
    return schema


def _is_whole(schema: Schema) -> bool:
    return "type" in schema and types((schema,)) & {"integer", "number"} == {"integer"}
