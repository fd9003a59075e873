"""A request's input items, as a chat's messages.

Each item first becomes an *entry*: a part of a message, without labels. The store keeps entries.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from forerun.errors import ContextError, ForerunError, blaming, brief, must_be
from forerun.protocols.bodies import Body, Json, optional, required
from forerun.protocols.left_out import note_for
from forerun.protocols.opaque import thinking_in
from forerun.protocols.responses.stored import OwnResponses, packed
from forerun.protocols.responses.tools import Callee, custom_arguments
from forerun.settings.schemas import function_of

MAX_ITEMS = 50_000
MAX_HISTORY_BYTES = 48 * 2**20  # a body's text may triple in ASCII
_ROLES = ("system", "developer", "user", "assistant")
_MEDIA = {"input_image": "image", "input_file": "document", "input_audio": "audio"}


def read_history(body: Body, responses: OwnResponses) -> list[bytes]:
    """The entries of the previous response and of the input."""
    previous, items = optional(body, "previous_response_id", str), body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    elif not isinstance(items, list | None):
        raise must_be("input", items, "a text or an array of items")
    history = [] if previous is None else responses.history(previous)
    if len(history) + len(items or ()) > MAX_ITEMS:
        raise ContextError(f"The conversation has over {MAX_ITEMS:,} items; shorten it.")
    size = sum(map(len, history))
    for index, item in enumerate(items or ()):
        history.append(entry(_resolved(item, responses), f"input[{index}]"))
        if (size := size + len(history[-1])) > MAX_HISTORY_BYTES:
            raise ContextError(f"The conversation has over {MAX_HISTORY_BYTES >> 20} MiB; shorten it.")
    return history


def entry(item: object, place: str) -> bytes:
    if not isinstance(item, dict):
        raise must_be(place, item, "an object")
    with blaming(f"In {place}"):
        return packed(_entry(item))


def conversation(history: Iterable[bytes], *, past_reasoning: bool) -> tuple[list[Json], list[object]]:
    """The messages, and the tools that items have added."""
    entries = [*map(json.loads, history)]
    tools = [tool for each in entries for tool in each.get("tools", ())]
    messages = [*map(_joined, _turns(each for each in entries if "role" in each))]
    if not past_reasoning:
        asked = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
        for message in messages[:asked]:
            message.pop("reasoning_content", None)
    return messages, tools


def _resolved(item: Any, responses: OwnResponses) -> object:
    match item:
        case {"type": "reasoning", "id": str(name)} if not item.get("content"):
            return responses.item(name) or item
        case {"id": str(name)} if item.get("type") in ("item_reference", None) and "role" not in item:
            return responses.require_item(name)
    return item


def _entry(item: Body) -> Json:
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise must_be("role", role, f"one of {', '.join(_ROLES)}")
            return {"role": role, "content": _text(item, "content")}
        case "reasoning":
            return {"role": "assistant", "reasoning_content": text} if (text := _reasoning(item)) else {}
        case "function_call":
            return _call(item, required(item, "arguments", str))
        case "custom_tool_call":
            return _call(item, custom_arguments(required(item, "input", str)))
        case "function_call_output" | "custom_tool_call_output":
            name = {"name": Callee.of(item).function} if item.get("name") else {}
            call = optional(item, "call_id", str)
            return {"role": "tool", "tool_call_id": call, "content": _output(item), **name}
        case "additional_tools":
            return {"tools": required(item, "tools", list)}
        case kind:
            raise ForerunError(f"Forerun does not support items of type {brief(kind, 40)}; leave it out.")


def _call(item: Body, arguments: str) -> Json:
    call = function_of(Callee.of(item).function, arguments=arguments)
    return {"role": "assistant", "tool_calls": [{"id": required(item, "call_id", str), **call}]}


def _text(item: Body, name: str) -> str:
    match item.get(name):
        case str(text):
            return text
        case list(parts):
            return "".join(map(_part, parts))
        case other:
            raise must_be(name, other, "a text or an array of parts")


def _output(item: Body) -> str:
    """Its parts are joined as in a chat's tool message."""
    if not isinstance(parts := item.get("output"), list):
        return _text(item, "output")
    return "\n".join(map(_output_part, parts))


def _output_part(part: object) -> str:
    match part:
        case {"type": str(kind)} if kind in _MEDIA:
            return note_for(_MEDIA[kind])
    return _part(part)


def _part(part: object) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)} | {
            "type": "refusal",
            "refusal": str(text),
        }:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise ForerunError(f"Forerun reads only text, and no {kind!r:.40}; leave that part out.")
    raise must_be("A part", part, "an object with a type and a text")


def _reasoning(item: Body) -> str:
    """A summary is not what a model thought."""
    if item.get("content"):
        return _text(item, "content")
    return thinking_in(optional(item, "encrypted_content", str), "encrypted_content")


def _turns(entries: Iterable[Json]) -> Iterator[list[Json]]:
    """One reply's entries are its thinking, and then text and calls, but never two texts in a row."""
    turn: list[Json] = []
    for each in entries:
        if turn and not (each["role"] == turn[-1]["role"] == "assistant" and _follows(turn[-1], each)):
            yield turn
            turn = []
        turn.append(each)
    if turn:
        yield turn


def _follows(last: Json, new: Json) -> bool:
    if "reasoning_content" in new:
        return "reasoning_content" in last
    return not ("content" in last and "content" in new)


def _joined(turn: list[Json]) -> Json:
    message = turn[0] | {"content": "".join(each.get("content", "") for each in turn)}
    if "reasoning_content" in message:
        message["reasoning_content"] = "".join(each.get("reasoning_content", "") for each in turn)
    if calls := [call for each in turn for call in each.get("tool_calls", ())]:
        message["tool_calls"] = calls
    return message
