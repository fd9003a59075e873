"""Checks of the settings that hold JSON: `schema`, `tools` and `tool_choice`. Each returns a copy."""

import json
from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError, must_be, one_line

MAX_SCHEMA_BYTES = 256_000
MAX_TOOLS_BYTES = 1_000_000
MAX_TOOLS = 512
MAX_NESTING = 64
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def checked_schema(name: str, value: Any, vocab_size: int) -> dict[str, Any]:
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise must_be(name, value, "a JSON Schema object or a pydantic model")
    return dict(_copied(name, dict(value), MAX_SCHEMA_BYTES))


def checked_tools(name: str, value: object, vocab_size: int) -> list[dict[str, Any]]:
    if not isinstance(value, list | tuple):
        raise must_be(name, value, "a list of tools")
    if len(value) > MAX_TOOLS:
        raise ForerunError(f"There are {len(value)} tools, and the limit is {MAX_TOOLS}; pass fewer.")
    tools, names = _copied(name, value, MAX_TOOLS_BYTES), set()
    for index, tool in enumerate(tools):
        if not (called := named(tool)) or not isinstance(tool["function"].get("parameters") or {}, dict):
            raise ForerunError(
                f"{name}[{index}] must be {{'type': 'function', 'function': {{'name': ..., "
                "'parameters': a JSON Schema object}}; correct it."
            )
        if called in names:
            raise ForerunError(f"Two tools are called {called!r:.60}; rename one.")
        names.add(called)
    return list(tools)


def checked_tool_choice(name: str, value: object, vocab_size: int) -> object:
    if called := named(value):
        return function_of(called)
    if not isinstance(value, str) or value not in ("auto", "none", "required"):
        raise must_be(
            name, value, "'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}"
        )
    return value


def require_chosen_tool(tools: list[dict[str, Any]], choice: object) -> None:
    if choice == "required" and not tools:
        raise ForerunError("tool_choice is 'required', but there are no tools; pass some.")
    if named(choice) and named(choice) not in map(named, tools):
        raise ForerunError(f"tool_choice names {named(choice)!r:.60}, which is not among the tools; add it.")


def function_of(name: str, **members: object) -> dict[str, Any]:
    """A chat's tool, `tool_choice` or call, without the members that are None."""
    given = {key: value for key, value in members.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def named(tool: object) -> str | None:
    """The function's name in a tool, or in a `tool_choice`."""
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


def _copied(name: str, value: object, most_bytes: int) -> Any:
    deep = ForerunError(f"{name} nests deeper than {MAX_NESTING} levels; flatten it with $defs and $ref.")
    text = bytearray()
    try:
        for part in _ENCODER.iterencode(value):  # `dumps` would hold the GIL until it had written it all
            text += part.encode()
            if len(text) > most_bytes:
                raise ForerunError(f"{name} is too large: the limit is {most_bytes} bytes; shorten it.")
        level = [copy := json.loads(text)]
    except RecursionError:
        raise deep from None
    except (TypeError, ValueError) as error:
        raise ForerunError(f"{name} is not JSON ({one_line(error)}); use plain data.") from error
    for _ in range(MAX_NESTING):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise deep
    return copy
