"""OpenAI's messages and tools, put as a chat template expects them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from forerun.errors import ForerunError, must_be
from forerun.text.template import ChatTemplate

Message = dict[str, Any]

_TOOLS = """You can call functions to answer the user. Each line between these tags describes one:
<tools>
{}
</tools>

To call a function, write its name and its arguments as JSON, in exactly this form:
<tool_call>
{{"name": <the function's name>, "arguments": <a JSON object>}}
</tool_call>"""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_QUESTION: Message = {"role": "user", "content": "?"}
_WITH_SYSTEM: list[Message] = [{"role": "system", "content": "."}, _QUESTION]
_CALL = {"id": "0" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_WITH_RESULT: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": ".", "tool_calls": [_CALL]},
    {"role": "tool", "content": ".", "name": "f", "tool_call_id": _CALL["id"]},
]


def render(template: ChatTemplate, given: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """What the template does not know of tools is written in the Hermes format."""
    tools = variables.get("tools")
    known = template.words(with_tools=tools is not None)
    for index, message in enumerate(given):
        # Many templates would drop such a message without a word.
        if message["role"] not in _ROLES and message["role"] not in known:
            raise must_be(f"The role of messages[{index}]", message["role"], f"one of {', '.join(_ROLES)}")
    names: dict[str, str] = {}
    messages = [_standard(dict(each), f"messages[{i}]", names) for i, each in enumerate(given)]
    if "developer" not in known:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if template.mentions("[TOOL_CALLS]"):
        messages = list(map(_with_short_ids, messages))
    if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
        # A template may name the role only to refuse it.
        refuses = "tools" not in known and _refuses(template, _WITH_RESULT)
        if refuses or "tool_calls" not in known:
            messages = _calls_as_text(messages, keep_results="tool" in known and not refuses)
    if tools and "tools" not in known:
        described = _TOOLS.format("\n".join(map(_json, tools)))
        if messages[0]["role"] == "system":
            messages[0]["content"] += f"\n\n{described}"
        elif _refuses(template, _WITH_SYSTEM):
            messages[0]["content"] = f"{described}\n\n{messages[0]['content']}"
        else:
            messages.insert(0, {"role": "system", "content": described})
    return template.render(messages, variables)


def _refuses(template: ChatTemplate, messages: list[Message]) -> bool:
    try:
        template.render(messages, {})
    except ForerunError:
        return True
    return False


def _standard(message: Message, place: str, names: dict[str, str]) -> Message:
    """`names` gathers the tool of each call's id, since some templates name a result's tool."""
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ForerunError(f"{place} has tool_calls that are not a list; put them in one.")
        message["tool_calls"] = [_call(call, place) for call in calls]
        names |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}
    if message["role"] == "tool" and not message.get("name"):
        message["name"] = names.get(str(message.get("tool_call_id")))
    return message


def _call(call: Any, place: str) -> Message:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments: Any = function.get("arguments") or {}
            # A call that the model garbled comes back too, and stays as it was.
            with suppress(ValueError, TypeError, RecursionError):
                arguments = json.loads(arguments)
            # OpenAI's client puts the arguments first, and Mistral's templates write the keys in order.
            return {**call, "function": {"name": name, **function, "arguments": arguments}}
    raise ForerunError(
        f"{place} has a tool call with no name. Write {{'function': {{'name': ..., 'arguments': ...}}}}."
    )


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates insist on ids of nine letters or digits."""

    def short(given: object) -> str:
        if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.blake2b(ascii(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
    return message


def _calls_as_text(messages: list[Message], *, keep_results: bool) -> list[Message]:
    written: list[Message] = []
    previous = None
    for message in messages:
        if calls := message.pop("tool_calls", None):
            bodies = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
            tagged = [f"<tool_call>\n{_json(body)}\n</tool_call>" for body in bodies]
            message["content"] = "\n".join(filter(None, [message["content"], *tagged]))
        if message["role"] != "tool" or keep_results:
            written.append(message)
        else:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous == "tool":
                result = f"{written.pop()['content']}\n{result}"
            written.append({"role": "user", "content": result})
        previous = message["role"]
    return written


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ForerunError(f"A tool or a call's arguments are not JSON ({error}); use plain data.") from error
