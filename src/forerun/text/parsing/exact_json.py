"""JSON that is read and written again with no value changed or lost."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True)
class Number:
    """A number kept as text, since a float would round it."""

    text: str


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key!r} has two values")
    return found


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


def _decoder(**more: Any) -> json.JSONDecoder:
    return json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=_no_constant, **more)


# A line break in a string can only mean itself.
DECODER = _decoder(object_pairs_hook=unique, strict=False)


def is_object(text: str) -> bool:
    """Whether the text is a JSON object that any client can parse."""
    try:
        return isinstance(_decoder().decode(text), dict)
    except (ValueError, RecursionError):
        return False


def written(value: object) -> str:
    """In the style of `json.dumps`."""
    match value:
        case Number(text):
            return text
        case dict():
            if not all(isinstance(key, str) for key in value):
                raise ValueError("a key is not a string")
            return "{" + ", ".join(f"{written(key)}: {written(each)}" for key, each in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(written, value)) + "]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
