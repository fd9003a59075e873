"""A request's JSON, and its fields by type."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from forerun.errors import ForerunError, must_be, one_line, unsupported

Json: TypeAlias = dict[str, Any]
Body: TypeAlias = Mapping[str, Any]
_T = TypeVar("_T")

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 128
# `json` holds the GIL while it builds them, which takes seconds for the 8 million that fit in a body.
MAX_NODES = 2**20  # arrays, objects and the objects' members
_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}:"'))


def parse_json(data: bytes) -> object:
    try:
        text = data.decode("utf-8-sig")
        _require_limits(data)
        # Unlike the built-in `float`, a Python function lets other threads run between the numbers.
        return json.loads(text, parse_constant=_no_number, parse_float=lambda number: float(number))
    except UnicodeDecodeError as error:
        raise ForerunError(f"This is not UTF-8 text ({error}); save it as UTF-8.") from error
    except ValueError as error:
        raise ForerunError(f"This is not JSON ({one_line(error)}); give one object in UTF-8.") from error


def _require_limits(data: bytes) -> None:
    """Counts the punctuation outside strings, so that no value is built before the limits are checked."""
    marks = data.replace(rb"\\", b"").replace(rb"\"", b"").translate(None, _NOT_STRUCTURE)
    if len(marks) <= MAX_DEPTH:
        return
    codes = np.frombuffer(marks, np.uint8)
    codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    opens, closes = (codes == ord("[")) | (codes == ord("{")), (codes == ord("]")) | (codes == ord("}"))
    if np.count_nonzero(opens | (codes == ord(":"))) > MAX_NODES:
        raise ForerunError(f"The JSON has over {MAX_NODES:,} arrays, objects and members; send fewer.")
    if np.cumsum(opens.view(np.int8) - closes, dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise ForerunError(f"The JSON is nested more than {MAX_DEPTH} deep; flatten it.")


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


def require_only(members: Body, place: str, *known: str) -> None:
    for name, value in members.items():
        if name not in known and value is not None:
            raise unsupported(f"{place}.{name}", value)
