"""`forerun chat`"""

import sys
from typing import Any

import click

from forerun.cli import terminal
from forerun.cli.chat.commands import KEYS, obey
from forerun.cli.chat.conversation import Conversation
from forerun.cli.chat.lines import piped_lines
from forerun.cli.flags import Command, TerminalModelFlags, model_argument
from forerun.cli.replies import REPLY_FLAGS, opening, reply_settings
from forerun.cli.trace_file import trace_file
from forerun.errors import ContextError, ForerunError
from forerun.loading.found import short_name
from forerun.model import Model


@click.command(cls=Command, params=[*REPLY_FLAGS])
@model_argument
@click.option("--no-history", is_flag=True, help="Neither read nor write the file of what you have typed.")
def chat(name: str | None, system: str | None, no_history: bool, **flags: Any) -> None:
    """Talk with a model. /help lists the commands, Ctrl-C stops a reply, and Ctrl-D leaves."""
    settings, loading = reply_settings(flags), TerminalModelFlags.read(flags, name)
    write_trace = click.get_current_context().with_resource(trace_file(flags["trace_path"]))
    frontend, is_person = loading.load(), sys.stdin.isatty()
    with Model(frontend) as model:
        if frontend.tokenizer.chat_template is None:
            raise ForerunError(
                "The model has no chat template; use `forerun generate`, a chat model or --chat-template."
            )
        talk = Conversation(
            short_name(loading.model), model, frontend, flags, write_trace, settings, opening(system)
        )
        lines = piped_lines()
        if is_person:
            terminal.note(KEYS)
            if sys.stdout.isatty() or sys.stderr.isatty():
                from forerun.cli.chat.keyboard import typed_lines

                lines = typed_lines(keep_history=not no_history)
        for line in lines:
            try:
                if not obey(talk, line):
                    return
            except ForerunError as error:
                if not is_person:
                    raise
                terminal.fail(f"{error}{' /clear starts a new chat.' * isinstance(error, ContextError)}")
            except KeyboardInterrupt:
                terminal.note("stopped")
