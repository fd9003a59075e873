"""Markup has no types, so a tool's schema tells whether 7 is a number."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from forerun.text.parsing.exact_json import DECODER, written
from forerun.text.parsing.schema_choices import (
    Choice,
    References,
    Schema,
    constants,
    of_key,
    required,
    type_of,
    types,
)

_MAX_CHOICES = 256
UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def typed(arguments: Mapping[str, Any], parameters: Schema) -> dict[str, Any]:
    """The arguments with their types, by the first branch of the schema that they fit best."""
    references = References(parameters)
    candidates = []
    for choice in list(islice(references.choices([parameters]), _MAX_CHOICES)) or [()]:
        read = {
            key: _read(text, list(references.choices(of_key(choice, key))))
            for key, text in arguments.items()
            if isinstance(text, str)
        }
        misfits = sum(not fits for _, fits in read.values()) + len({*required(choice)} - arguments.keys())
        unknown = sum(not of_key(choice, key) for key in read)
        candidates.append(((misfits, unknown), {key: value for key, (value, _) in read.items()}))
    return {**arguments, **min(candidates, key=lambda candidate: candidate[0])[1]}


def _read(text: str, choices: Sequence[Choice]) -> tuple[object, bool]:
    """The value, and whether it has a type or is a constant that the schema allows."""
    if any(text in (constants(choice) or ()) for choice in choices):
        return text, True
    is_string = _fits(text, choices)
    with suppress(*UNREADABLE):
        value = _parsed(text.strip())
        fits = _fits(plain := json.loads(written(value)), choices)
        if not is_string and (fits or not any("string" in types(choice) for choice in choices)):
            return value, fits
        if fits and not isinstance(plain, str) and text == text.strip():
            return value, True
    return text, is_string


def _parsed(text: str) -> object:
    """Templates write `True` and `None` as Python does, and so models write whole lists that way."""
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError:
        # Only Python's own spelling is sure to mean what `literal_eval` makes of it.
        if "\\" in text or repr(value := ast.literal_eval(text)) != text:
            raise
        return value


def _fits(value: object, choices: Sequence[Choice]) -> bool:
    return any(
        type_of(value) in types(choice) and ((listed := constants(choice)) is None or value in listed)
        for choice in choices
    )
