"""The messages that clients send, checked and put in one form."""

import json
from collections import deque
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from forerun.errors import ForerunError, must_be

Message = dict[str, Any]

INSTRUCTING = ("system", "developer")
_ROLES = (*INSTRUCTING, "user", "assistant", "tool")


def read_messages(given: Sequence[Mapping[str, Any]], other_roles: Container[str]) -> list[Message]:
    """Copies whose content is a string, and whose calls and results are paired by their ids."""
    messages = [_message(dict(each), index, other_roles) for index, each in enumerate(given)]
    paired: list[Message] = []
    names: dict[str, str] = {}
    calls: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            paired += _in_order(run, calls, names)
        else:
            paired += run
            calls = run[-1].get("tool_calls", [])
            names |= {c["id"]: c["function"]["name"] for each in run for c in each.get("tool_calls", ())}
    return paired


def leading_instructions(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ForerunError(f"A tool, a call or a result is not JSON ({error}); use plain data.") from error


def _message(message: Message, index: int, other_roles: Container[str]) -> Message:
    place, role = f"messages[{index}]", message.get("role")
    if not isinstance(role, str) or not role:
        raise ForerunError(f"{place} has no role. Set 'role' to a string such as 'user' or 'assistant'.")
    if role == "function":
        message["role"] = "tool"
    elif role not in _ROLES and role not in other_roles:
        raise must_be(f"The role of {place}", role, f"one of {', '.join(_ROLES)}")
    if isinstance(images := message.get("images"), list) and images:  # Ollama's form
        raise ForerunError(f"{place} has images, which the model would not see. Send only text.")
    message["content"] = _content(message, place)
    if refusal := message.pop("refusal", None):
        message["content"] = "\n\n".join(filter(None, [message["content"], str(refusal)]))
    legacy = message.pop("function_call", None)
    if calls := message.pop("tool_calls", None) or (legacy and [{"function": legacy}]):
        if not isinstance(calls, list | tuple):
            raise ForerunError(f"{place} has tool_calls that are not a list; put them in one.")
        message["tool_calls"] = [_call(call, place, f"call_{index}_{n}") for n, call in enumerate(calls)]
    return message


def _content(message: Message, place: str) -> str:
    match message:
        case {"content": str(text)}:
            return text
        case {"content": [*parts]}:
            # A tool's parts are separate items: the numbers 1 and 2 must not become 12.
            return ("\n" if message["role"] == "tool" else "").join(_text(part, place) for part in parts)
        case {"role": "tool", "content": Mapping() | int() | float() as result}:
            return as_json(result)
    # Another role's message without the key probably has its text under a wrong one.
    if message.get("content") is None and ("content" in message or message["role"] == "assistant"):
        return ""
    raise ForerunError(f"{place} has no text. Set 'content' to a string or a list of text parts.")


def _text(part: object, place: str) -> str:
    match part:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return text
    raise ForerunError(
        f"{place} has a part that is not text. Write each as {{'type': 'text', 'text': '...'}}."
    )


def _call(call: Any, place: str, spare_id: str) -> Message:
    match call:
        case {"function": {"name": str(name)} as function}:
            # OpenAI's client puts the arguments first, and Mistral's templates write the keys in order.
            function = {"name": name, **function, "arguments": _arguments(function.get("arguments"))}
            return {"type": "function", **call, "id": str(call.get("id") or spare_id), "function": function}
    raise ForerunError(
        f"{place} has a tool call with no name. Write {{'function': {{'name': ..., 'arguments': ...}}}}."
    )


def _arguments(given: object) -> Mapping[str, Any] | str:
    """A call that the model garbled comes back too, and stays the text that it was."""
    value = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(given.strip() or "{}")
    if value is None or isinstance(value, Mapping):
        return value or {}
    return given if isinstance(given, str) else as_json(given)


def _in_order(results: list[Message], calls: list[Message], names: Mapping[str, str]) -> list[Message]:
    """The results in their calls' order, since most templates write no ids. `names` has each id's tool."""
    answered = {str(result.get("tool_call_id")) for result in results}
    waiting: dict[str | None, deque[str]] = {}  # the calls without a result: all, and those of each tool
    for call in calls:
        for name in (None, call["function"]["name"]):
            waiting.setdefault(name, deque()).append(call["id"])
    for result in results:
        if given := result.pop("tool_call_id", None):
            result["tool_call_id"] = str(given)
        else:
            ids = waiting.get(str(result.get("name"))) or waiting.get(None)
            while ids and ids[0] in answered:
                ids.popleft()
            if ids:
                result["tool_call_id"] = ids[0]
                answered.add(ids[0])
        result["name"] = result.get("name") or names.get(result.get("tool_call_id") or "")
    places = {call["id"]: place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
