"""`forerun chat`"""

import sys
from typing import Any

import click

from forerun.cli import terminal
from forerun.cli.flags import Command, ModelFlags, model_argument
from forerun.cli.keyboard import CLEAR, read_turns
from forerun.cli.replies import REPLY_FLAGS, opening, print_reply, reply_settings
from forerun.cli.trace_file import trace_file
from forerun.errors import ForerunError
from forerun.model import Model


@click.command(cls=Command, params=[*REPLY_FLAGS])
@model_argument
def chat(name: str | None, system: str | None, **flags: Any) -> None:
    """Talk with a model. Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves."""
    settings, loading = reply_settings(flags), ModelFlags.read(flags, name)
    write_trace = click.get_current_context().with_resource(trace_file(flags["trace_path"]))
    frontend = loading.load()
    if frontend.tokenizer.chat_template is None:
        raise ForerunError(
            "The model has no chat template; use `forerun generate`, a chat model or --chat-template."
        )
    messages = opening(system)
    with Model(frontend) as model:
        for line in read_turns():
            if line == CLEAR:
                messages = opening(system)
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
                message, whole = print_reply(stream := model.stream(turn, **settings), flags)
            except ForerunError as error:
                if not sys.stdin.isatty():
                    raise
                terminal.fail(f"{error} /clear starts a new chat.")
            except KeyboardInterrupt:
                terminal.note("stopped")
            else:
                write_trace(frontend.pair, stream.reply)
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
