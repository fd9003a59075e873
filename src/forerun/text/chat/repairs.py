"""Ways to put a history in a plainer form, for a template that refuses it or leaves something out.

Each keeps every text, and changes nothing that it is given. What a template does not know of tools is
written in the Hermes format.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from forerun.text.chat.messages import INSTRUCTING, Message, as_json, leading_instructions

_TOOLS = """You can call functions to answer the user. Each line between these tags describes one:
<tools>
{}
</tools>

To call a function, write its name and its arguments as JSON, in exactly this form:
<tool_call>
{{"name": <the function's name>, "arguments": <a JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Sequence[Any] | None = None


Repair = Callable[[Chat], Chat]


def with_functions(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    """`change` gets each call's name and arguments, and gives the keys to replace."""

    def changed(message: Message) -> Message:
        calls = message["tool_calls"]
        return message | {
            "tool_calls": [call | {"function": call["function"] | change(call["function"])} for call in calls]
        }

    return replace(chat, messages=[changed(each) if "tool_calls" in each else each for each in chat.messages])


def complete_tools(chat: Chat) -> Chat:
    def complete(tool: Any) -> Any:
        match tool:
            case {"function": Mapping() as function}:
                parameters = function.get("parameters") or {}
                if isinstance(parameters, Mapping):
                    parameters = {"type": "object", "properties": {}, **parameters}
                filled = {"description": function.get("description") or "", "parameters": parameters}
                return {**tool, "function": {**function, **filled}}
        return tool

    return replace(chat, tools=chat.tools and list(map(complete, chat.tools)))


def defaults_as_text(chat: Chat) -> Chat:
    """gpt-oss's template adds the default of a parameter with `enum` or `oneOf` to a string."""

    def changed(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if value.keys() & {"enum", "oneOf"} and not isinstance(value.get("default", ""), str):
            return {**value, "default": as_json(value["default"])}
        return {key: changed(each) for key, each in value.items()}

    return replace(chat, tools=chat.tools and list(map(changed, chat.tools)))


def arguments_as_objects(chat: Chat) -> Chat:
    return with_functions(
        chat, lambda f: {"arguments": {"arguments": f["arguments"]}} if isinstance(f["arguments"], str) else f
    )


def arguments_as_text(chat: Chat) -> Chat:
    return with_functions(
        chat, lambda f: f if isinstance(f["arguments"], str) else {"arguments": as_json(f["arguments"])}
    )


def developer_as_system(chat: Chat) -> Chat:
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in chat.messages]
    return replace(chat, messages=messages)


def one_system(chat: Chat) -> Chat:
    leading = leading_instructions(chat.messages)
    first = [_joined(leading) | {"role": "system"}] if leading else []
    return replace(chat, messages=first + chat.messages[len(leading) :])


def late_system_as_user(chat: Chat) -> Chat:
    """Each keeps its place, so that the prompt before it is still in the prefix cache."""
    start = len(leading_instructions(chat.messages))
    rest = [each | {"role": "user"} if each["role"] in INSTRUCTING else each for each in chat.messages]
    return replace(chat, messages=chat.messages[:start] + rest[start:])


def system_in_user(chat: Chat, *, last: bool) -> Chat:
    """Moves the system text into the user's first message, or into the last."""
    system, *rest = chat.messages
    if system["role"] != "system":
        return chat
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users or (users[0] > 0 and not last):
        return replace(chat, messages=[system | {"role": "user"}, *rest])
    index = users[-1 if last else 0]
    rest[index] = _joined([system, rest[index]])
    return replace(chat, messages=rest)


def one_call_a_turn(chat: Chat) -> Chat:
    messages: list[Message] = []
    for message, results in _with_results(chat.messages):
        by_id: dict[object, list[Message]] = {}
        for result in results:
            by_id.setdefault(result.get("tool_call_id"), []).append(result)
        turn = message
        for call in message.get("tool_calls", ()):
            messages += [turn | {"tool_calls": [call]}, *by_id.pop(call["id"], ())]
            turn = {"role": message["role"], "content": ""}
        messages += [] if "tool_calls" in message else [message]
        messages += [result for left in by_id.values() for result in left]
    return replace(chat, messages=messages)


def text_before_calls(chat: Chat) -> Chat:
    messages: list[Message] = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"].strip():
            messages += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            messages.append(message)
    return replace(chat, messages=messages)


def stray_results_as_text(chat: Chat) -> Chat:
    """Makes user messages of the tool results that do not come right after their call."""
    messages: list[Message] = []
    for message, results in _with_results(chat.messages):
        ids = {call["id"] for call in message.get("tool_calls", ())}
        messages += _as_user([message]) if message["role"] == "tool" else [message]
        messages += [each for each in results if each.get("tool_call_id") in ids]
        messages += _as_user([each for each in results if each.get("tool_call_id") not in ids])
    return replace(chat, messages=messages)


def results_as_text(chat: Chat) -> Chat:
    messages: list[Message] = []
    for role, group in groupby(chat.messages, lambda message: message["role"]):
        run = list(group)
        messages += _as_user(run) if role == "tool" else run
    return replace(chat, messages=messages)


def calls_as_text(chat: Chat) -> Chat:
    def tagged(functions: list[Message]) -> str:
        return "\n".join(f"<tool_call>\n{as_json(each)}\n</tool_call>" for each in functions)

    return replace(chat, messages=_with_calls_in_text(chat.messages, tagged, gap="\n"))


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    described = {"role": "system", "content": _TOOLS.format("\n".join(map(as_json, chat.tools)))}
    first, *rest = chat.messages
    if first["role"] in INSTRUCTING:
        return Chat([_joined([first, described]), *rest])
    return Chat([described, first, *rest])


def in_granite_form(chat: Chat) -> Chat:
    """Granite 3's templates write the tools, but no calls."""
    return replace(chat, messages=_with_listed_calls(chat.messages, ""))


def in_lfm2_form(chat: Chat) -> Chat:
    """LFM2's older templates write the tools, but no calls."""

    def spelled(function: Message) -> str:
        given = function["arguments"]
        pairs = [("arguments", given)] if isinstance(given, str) else given.items()
        keywords = (
            f"{key}={repr(each) if isinstance(each, bool | None) else as_json(each)}" for key, each in pairs
        )
        return f"{function['name']}({', '.join(keywords)})"

    def listed(functions: list[Message]) -> str:
        return f"<|tool_call_start|>[{', '.join(map(spelled, functions))}]<|tool_call_end|>"

    return replace(chat, messages=_with_calls_in_text(chat.messages, listed))


def in_phi_form(chat: Chat) -> Chat:
    """Phi-4-mini's template takes the tools as a text in the system message, and writes no calls."""
    messages = _with_listed_calls(chat.messages, "<|/tool_call|>")
    if chat.tools:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": "You can call these tools."})
        functions = [tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in chat.tools]
        messages[0]["tools"] = as_json(functions)
    return replace(chat, messages=messages)


def alternating(chat: Chat) -> Chat:
    """The user speaks first, and then the two take turns. As in Mistral's templates, calls do not count."""
    messages: list[Message] = []
    due, other = "user", "assistant"
    for (role, calls), group in groupby(chat.messages, lambda each: (each["role"], "tool_calls" in each)):
        run = list(group)
        if role == other:
            # Templates find the last message by comparing, so no two of these may be equal.
            messages.append({"role": due, "content": "", "position": len(messages)})
            due, other = other, due
        if role == due and not calls:
            run = [_joined(run)]
            due, other = other, due
        messages += run
    if all(message["role"] != "user" for message in messages):
        messages.append({"role": "user", "content": ""})
    return replace(chat, messages=messages)


def no_empty_text(chat: Chat) -> Chat:
    messages = [
        each if each["content"] or "tool_calls" in each else each | {"content": " "} for each in chat.messages
    ]
    return replace(chat, messages=messages)


def text_as_parts(chat: Chat) -> Chat:
    messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat.messages]
    return replace(chat, messages=messages)


def _with_listed_calls(given: list[Message], closing: str) -> list[Message]:
    return _with_calls_in_text(given, lambda functions: f"<|tool_call|>{as_json(functions)}{closing}")


def _with_calls_in_text(
    given: list[Message], spell: Callable[[list[Message]], str], gap: str = ""
) -> list[Message]:
    messages = list(map(dict, given))
    for message in messages:
        if calls := message.pop("tool_calls", None):
            bodies = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
            message["content"] = gap.join(filter(None, [message["content"], spell(bodies)]))
    return messages


def _joined(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in messages)))}


def _as_user(results: list[Message]) -> list[Message]:
    text = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return [{"role": "user", "content": text}] if results else []


def _with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results that follow it. Only the first can be a result itself."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or index == 0]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]
