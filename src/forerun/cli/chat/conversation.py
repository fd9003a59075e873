"""A chat's messages and settings. A step that fails leaves both as they were."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from forerun.cli import terminal
from forerun.cli.replies import print_reply, require_printed
from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.frontend.reply import Reply
from forerun.loaded import Pair
from forerun.model import Model
from forerun.settings.call import checked
from forerun.text.chat.messages import Message, read_messages


@dataclass
class Conversation:
    name: str  # the model's
    model: Model
    frontend: Frontend
    flags: Mapping[str, Any]
    write_trace: Callable[[Pair, Reply], None]
    given: Mapping[str, Any]  # the settings that the flags gave
    messages: list[Message]
    settings: dict[str, Any] = field(init=False)
    unanswered: list[Message] = field(default_factory=list)  # a turn whose reply failed, for /retry
    file: Path | None = None  # that it was last saved in or loaded from
    saved: dict[Path, bytes | None] = field(default_factory=dict)  # what it has left in each of its files

    def __post_init__(self) -> None:
        self.settings = dict(self.given)

    @property
    def system(self) -> list[Message]:
        return list(takewhile(lambda each: each["role"] in ("system", "developer"), self.messages))

    def configure(self, settings: Mapping[str, Any]) -> None:
        require_printed(settings, as_json=self.flags["as_json"])
        self.frontend.options(settings)
        self.settings = checked(settings)

    def restart(self, messages: list[Message]) -> None:
        """It is another chat from now on, which must not replace the files of this one."""
        self.messages, self.unanswered, self.file, self.saved = messages, [], None, {}

    def say(self, text: str) -> None:
        waiting = _waiting_calls(self.messages)
        turn = {"role": "tool", "tool_call_id": waiting[0]["id"]} if waiting else {"role": "user"}
        if waiting[1:]:
            self.messages.append(turn | {"content": text})
            self.ask_for_result()
        else:
            self.unanswered = [turn | {"content": text}]
            self._answer([*self.messages, *self.unanswered])

    def retry(self) -> None:
        asked = [*self.messages, *self.unanswered]
        if not asked or asked[-1]["role"] not in ("user", "tool") or _waiting_calls(asked):
            replies = [index for index, each in enumerate(asked) if each["role"] == "assistant"]
            if not replies:
                raise ForerunError("There is no reply to try again; send a message first.")
            asked = asked[: replies[-1]]
        before = self.messages
        if self._answer(asked) and self.messages == before:
            terminal.note("The same reply came again. It varies with /set temperature 0.8, and with no seed.")

    def ask_for_result(self) -> None:
        if waiting := _waiting_calls(self.messages):
            terminal.note(f"The next line is the result of {waiting[0]['function']['name']}.")

    def _answer(self, asked: list[Message]) -> bool:
        """Whether the reply is whole."""
        stream = self.model.stream(asked, **self.settings)
        message, whole = print_reply(stream, {**self.flags, "tools": self.settings.get("tools")})
        if message["content"] or whole:
            self.messages, self.unanswered = [*asked, message], []
        self.write_trace(self.frontend.pair, stream.reply)
        self.ask_for_result()
        return whole


def _waiting_calls(messages: list[Message]) -> list[Message]:
    """The last reply's tool calls that have no result yet."""
    answered = []
    for message in reversed(read_messages(messages, ())):
        if message["role"] != "tool":
            return [call for call in message.get("tool_calls", []) if call["id"] not in answered]
        answered.append(message.get("tool_call_id"))
    return []
