"""`forerun chat`"""

import sys
from dataclasses import replace
from typing import Any

from forerun.cli import terminal
from forerun.cli.flags import ModelFlags, ModelName, ReplyFlags, SettingFlags
from forerun.cli.keyboard import CLEAR, read_turns
from forerun.cli.replies import print_reply
from forerun.errors import ForerunError
from forerun.model import Model


def chat(
    loading: ModelFlags,
    sampling: SettingFlags,
    output: ReplyFlags,
    name: ModelName = None,
) -> None:
    """Talk with a model. Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves."""
    settings = sampling.settings(**output.settings())
    frontend = replace(loading, model=name or loading.model).load(speculate=output.speculate)
    if frontend.tokenizer.chat_template is None:
        raise ForerunError("The model has no chat template; use `forerun generate`, or a chat model.")
    messages: list[dict[str, Any]] = output.opening()
    with Model(frontend) as model:
        for line in read_turns():
            if line == CLEAR:
                messages = output.opening()
                continue
            if waiting := _unanswered(messages):
                turn = [*messages, {"role": "tool", "tool_call_id": waiting[0]["id"], "content": line}]
                if waiting[1:]:
                    messages = turn
                    _ask_for_result(messages)
                    continue
            else:
                turn = [*messages, {"role": "user", "content": line}]
            try:
                message, whole = print_reply(
                    model.stream(turn, **settings), output, tools="tools" in settings
                )
            except ForerunError as error:
                if not sys.stdin.isatty():
                    raise
                terminal.fail(f"{error} /clear starts a new chat.")
            except KeyboardInterrupt:
                terminal.note("stopped")
            else:
                if message["content"] or whole:
                    messages = [*turn, message]
                _ask_for_result(messages)


def _unanswered(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last reply's tool calls that have no result yet."""
    for results, message in enumerate(reversed(messages)):
        if message["role"] != "tool":
            return list(message.get("tool_calls", [])[results:])
    return []


def _ask_for_result(messages: list[dict[str, Any]]) -> None:
    if waiting := _unanswered(messages):
        terminal.note(f"The next line is the result of {waiting[0]['function']['name']}.")
