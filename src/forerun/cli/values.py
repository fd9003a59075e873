"""From a flag's text to a setting's value, by the form that the setting declares."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.files import read_text
from forerun.frontend.audio import read_audio

MAX_JSON_BYTES = 2**24


def _text_or_file(flag: str, given: str) -> str:
    # Path.exists would raise an error for a text that is too long for a file's name.
    if not os.path.exists(given) or os.path.isdir(given):  # noqa: PTH110, PTH112
        return given
    return read_text(Path(given), f"{flag} {given}")


def _json_or_file(flag: str, given: str) -> object:
    if given.lstrip().startswith(("{", "[")):
        value = parse_json(flag, given)
    else:
        value = parse_json(f"{flag} {given}", read_bytes(flag, given))
    if value is None:
        raise ForerunError(f"{flag} {given} holds only null; correct it, or drop the flag.")
    return value


def parse_json(origin: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ForerunError(f"{origin} is not JSON ({error}); correct it.") from error


def read_bytes(flag: str, name: str) -> bytes:
    """Returns bytes, in which `json` also detects the UTF-16 that PowerShell saves."""
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111
            data = file.read(MAX_JSON_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ForerunError(f"{flag} cannot read {name!r:.200}: {cause}. Give a file of JSON.") from error
    if len(data) > MAX_JSON_BYTES:
        raise ForerunError(f"{flag} {name} is larger than {MAX_JSON_BYTES >> 20} MiB; give a smaller file.")
    return data


def _biases(flag: str, pairs: Iterable[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)}
    except ValueError as error:
        raise ForerunError(f"{flag} takes a token id and a number, as in 198=-5.") from error


def _tool_choice(flag: str, name: str) -> object:
    return name if name in ("auto", "none", "required") else {"type": "function", "function": {"name": name}}


# The forms whose flags may be repeated, with the type of one value.
REPEATED: Mapping[str | None, type] = {"ID": int, "ID=BIAS": str, "STRING": str}
READERS: Mapping[str | None, Callable[[str, Any], object]] = {
    "ID=BIAS": _biases,
    "JSON|FILE": _json_or_file,
    "TEXT|FILE": _text_or_file,
    "TOOL": _tool_choice,
    "AUDIO": lambda flag, path: read_audio(path),
}
