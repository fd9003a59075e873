"""`system` and `messages`, as the messages that a chat would hold."""

import re
from collections.abc import Iterator

from forerun.errors import ForerunError, must_be, unsupported
from forerun.protocols.bodies import Body, Json, optional, require_only, required
from forerun.protocols.completions.chat import read_messages
from forerun.protocols.left_out import note_for
from forerun.protocols.messages.tools import Tools
from forerun.protocols.opaque import thinking_in
from forerun.settings.schemas import function_of

# Claude Code starts its system prompt with a line that changes from one conversation to the next.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MEDIA = {"image": "image", "document": "PDF"}


class Conversation:
    """Reading it also loads and withdraws `tools`, as its blocks say."""

    def __init__(self, body: Body, tools: Tools) -> None:
        self.effort: object = None  # of the last system message that sets one
        self._tools, given = tools, read_messages(body)
        first, *rest = self._instructions(body.get("system") or "", "system") or [""]
        system = "".join([_BILLING.sub("", first), *rest])
        self.messages: list[Json] = [{"role": "system", "content": system}] if system else []
        last_user = max((at for at, each in enumerate(given) if each.get("role") == "user"), default=0)
        for index, message in enumerate(given):
            place = f"messages[{index}].content"
            match message.get("role"):
                case "user":
                    self.messages += self._user(_blocks(message.get("content"), place), place)
                case "assistant":
                    self.messages.append(_assistant(_blocks(message.get("content"), place), place))
                case "system":
                    self.messages += self._system(message, place, is_past=index < last_user)
                case role:
                    raise must_be(f"The role of messages[{index}]", role, "'user', 'assistant' or 'system'")
        self.continues = given[-1]["role"] == "assistant"
        if self.continues and "tool_calls" in self.messages[-1]:
            raise ForerunError("The last message has a tool_use; add a user message with its tool_result.")

    def _system(self, message: Body, place: str, *, is_past: bool) -> list[Json]:
        config = optional(message, "output_config", dict) or {}
        require_only(config, "A message's output_config", "effort")
        self.effort = config.get("effort") or self.effort
        text = "".join(self._instructions(message.get("content") or "", place))
        is_cleared = is_past and message.get("clear_at") == "next_user_message"
        return [{"role": "system", "content": text}] if text and not is_cleared else []

    def _instructions(self, content: object, place: str) -> list[str]:
        texts = []
        for block in _blocks(content, place):
            if block["type"] in ("tool_addition", "tool_removal"):
                self._tools.change(required(block, "tool", dict), on=block["type"] == "tool_addition")
            else:
                texts.append(_text(block, place))
        return texts

    def _user(self, blocks: list[Json], place: str) -> Iterator[Json]:
        results = [block for block in blocks if block["type"] == "tool_result"]
        for block in results:
            content = self._result(block, place)
            yield {"role": "tool", "tool_call_id": required(block, "tool_use_id", str), "content": content}
        own = [block for block in blocks if block["type"] != "tool_result"]
        if own or not results:
            # Some agents put what a tool has read beside its result.
            texts = (self._read(block, place, from_a_tool=bool(results)) for block in own)
            yield {"role": "user", "content": "".join(texts)}

    def _result(self, result: Body, place: str) -> str:
        if (status := result.get("status")) not in (None, "completed", "failed"):
            raise unsupported("tool_result.status", status)
        blocks = _blocks(result.get("content") or "", f"A tool_result in {place}")
        text = "\n".join(self._read(block, place, from_a_tool=True) for block in blocks)
        return f"Error: {text}" if optional(result, "is_error", bool) or status == "failed" else text

    def _read(self, block: Body, place: str, *, from_a_tool: bool) -> str:
        match block:
            case {"type": "document" | "search_result", "citations": {"enabled": True}}:
                raise unsupported("citations.enabled", True)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _quoted(block, text)
            case {"type": "document", "source": {"type": "content", "content": content}} | {
                "type": "search_result",
                "content": content,
            }:
                parts = _blocks(content, f"A {block['type']} in {place}")
                texts = (self._read(part, place, from_a_tool=from_a_tool) for part in parts)
                return _quoted(block, "\n".join(texts))
            case {"type": "tool_reference", "tool_name": str(name)}:
                self._tools.change({"type": "tool_reference", "name": name}, on=True)
                return f"The tool {name} can now be called."
            case {"type": "image" | "document" | "browser_state" as kind} if from_a_tool:
                return note_for(kind)
            case {"type": "image" | "document" as kind}:
                # At these words Claude Code takes the block out of its conversation.
                raise ForerunError(
                    f"Could not process {_MEDIA[kind]}: the model reads only text; take it out of {place}."
                )
        return _text(block, place)


def _blocks(content: object, place: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise must_be(place, content, "a string or an array of blocks")
    for block in content:
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise must_be(f"A block in {place}", block, "an object with a type")
    return content


def _assistant(blocks: list[Json], place: str) -> Json:
    thoughts, texts, calls = [], [], []
    for block in blocks:
        match block["type"]:
            case "thinking":
                shown, signature = (optional(block, name, str) for name in ("thinking", "signature"))
                thoughts.append(shown or thinking_in(signature, "A thinking block's signature"))
            case "tool_use":
                call = function_of(required(block, "name", str), arguments=required(block, "input", dict))
                calls.append({"id": required(block, "id", str), **call})
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case _:
                texts.append(_text(block, place))
    more = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(texts)} | {
        key: each for key, each in more.items() if each
    }


def _text(block: Body, place: str) -> str:
    if block["type"] != "text":
        raise ForerunError(
            f"Forerun cannot read a block of type {block['type']!r:.60} in {place}; take it out."
        )
    return required(block, "text", str)


def _quoted(block: Body, text: str) -> str:
    labels = (name for name in ("title", "source", "context") if isinstance(block.get(name), str))
    head = "".join(f"{name}: {block[name]}\n" for name in labels)
    return f"<{block['type']}>\n{head}{text}\n</{block['type']}>\n"
