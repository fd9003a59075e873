"""A request's JSON, and its fields by type."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

from forerun.errors import ForerunError, must_be, one_line

Json: TypeAlias = dict[str, Any]
Body: TypeAlias = Mapping[str, Any]
_T = TypeVar("_T")

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 128
_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


def parse_json(data: bytes) -> object:
    too_deep = ForerunError(f"The JSON is nested more than {MAX_DEPTH} deep; flatten it.")
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_constant=_no_number)
    except UnicodeDecodeError as error:
        raise ForerunError(f"This is not UTF-8 text ({error}); save it as UTF-8.") from error
    except ValueError as error:
        raise ForerunError(f"This is not JSON ({one_line(error)}); give one object in UTF-8.") from error
    except RecursionError as error:
        raise too_deep from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (outers := [each for each in level if isinstance(each, dict | list)]):
            return value
        level = [each for outer in outers for each in (outer.values() if isinstance(outer, dict) else outer)]
    raise too_deep


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")


def plain_number(value: Any) -> Any:
    """JSON has one kind of number, so 4.0 is 4, as pandas writes it. Past 2**53 it has been rounded."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def optional(body: Body, name: str, kind: type[_T]) -> _T | None:
    """A null is the same as a field left out."""
    value = body.get(name)
    if value is None or isinstance(value, kind):
        return value
    raise must_be(name, value, _KINDS[kind])


def required(body: Body, name: str, kind: type[_T]) -> _T:
    if (value := optional(body, name, kind)) is None:
        raise ForerunError(f"{name} is missing; give it as {_KINDS[kind]}.")
    return value
