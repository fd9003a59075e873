"""Tells a user's own columns, which are ignored, from settings that are misspelt or misplaced."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from forerun.errors import ForerunError
from forerun.protocols.settings import is_field
from forerun.settings.call import SETTINGS
from forerun.settings.fields import FIELDS
from forerun.tools.batch.tables.names import folded

_OURS = ("prompt", "messages", *(name for name in SETTINGS if name in FIELDS))
_MISSPELT = [*filter(is_field, _OURS)]
# Other servers' one-word fields, such as user or documents, are too likely to be a column's name.
_COMPOUNDS = [name for name, field in FIELDS.items() if "_" in name and field.verdict != "metadata"]
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
# Where other tools keep a line's settings.
_NESTS = ("options", "parameters", "params", "sampling_params", "generation_config", "extra_body", "body")
# At the top of a line these are columns, so the settings have vLLM's names there.
_GUIDED = {"choices": "guided_choice", "regex": "guided_regex", "grammar": "guided_grammar"}


def columns(row: Mapping[str, Any]) -> list[str]:
    """Any that may be meant as a setting come first."""
    names = (name for name in row if name != "id" and not is_field(name))
    return sorted(names, key=lambda name: name not in _GUIDED)


def ignored_warning(names: Sequence[str]) -> str:
    listed = ", ".join(f"{name!r:.40}" for name in names)
    hints = [
        f" To constrain the answers, rename {name} to {_GUIDED[name]}." for name in names if name in _GUIDED
    ]
    return f"These fields are no settings, and are ignored: {listed}.{''.join(hints)}"


def like_settings(names: Iterable[str], but: Iterable[str]) -> list[str]:
    """A table's columns that a plain line would read, as a header spells them."""
    used = {*map(folded, but), *_GUIDED}
    spellings = {name: re.sub("[- ]", "_", folded(name)) for name in names if folded(name) not in used}
    return [name for name, spelling in spellings.items() if _is_setting(spelling) or spelling in _SYSTEM]


def require_no_misplaced_setting(row: Mapping[str, Any]) -> None:
    """In a plain line, a column must not be a misspelt setting, or an object of settings."""
    for name in columns(row):
        if row[name] not in (None, "") and (meant := _meant(name[:80])):
            raise ForerunError(f"There is no field {name!r:.60}; did you mean {meant}?")
        match name, row[name]:
            case _, dict(nest) if name in _NESTS and any(_is_setting(key) for key in nest):
                raise ForerunError(f"A line's {name} is not read; move its fields to the top of the line.")
            case "format", {"type": "object" | "array" | "json_object" | "json_schema"}:
                raise ForerunError("A line's format is not read; send schema or response_format instead.")
            case "reasoning", dict(nest) if nest.keys() & {"effort", "enabled", "max_tokens"}:
                raise ForerunError("A line's reasoning is not read; send reasoning_effort instead.")


def require_no_setting_beside(row: Mapping[str, Any], body: Mapping[str, Any]) -> None:
    """In a line of an OpenAI batch, settings are read only from the body."""
    for name, value in row.items():
        if value not in (None, "") and name not in body and _is_setting(name) and name not in _GUIDED:
            raise ForerunError(f'{name} is not read beside "body"; move it inside.')


def _is_setting(name: str) -> bool:
    return name in (*_OURS, *_COMPOUNDS, "system", "num_predict")


@lru_cache(4096)
def _meant(name: str) -> str | None:
    spelling = name.lower().replace("-", "_")
    if get_close_matches(spelling, _SYSTEM, 1, cutoff=0.9):
        return "system"
    # The first letter tells a column such as n_tokens from min_tokens.
    close = get_close_matches(
        spelling, [ours for ours in _MISSPELT if ours[0] == spelling[:1]], 1, cutoff=0.82
    )
    return next(iter(close or get_close_matches(spelling, [*_MISSPELT, *_COMPOUNDS], 1, cutoff=0.9)), None)
