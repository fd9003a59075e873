"""`forerun generate`"""

import sys
from typing import Any

import click

from forerun.cli.flags import Command, TerminalModelFlags
from forerun.cli.piped import Piped, read_stdin
from forerun.cli.replies import REPLY_FLAGS, opening, print_reply, reply_settings
from forerun.cli.trace_file import trace_file
from forerun.errors import ForerunError
from forerun.model import Model


@click.command(cls=Command, params=[*REPLY_FLAGS])
@click.argument("prompt", required=False, help="In quotes. Text on stdin comes before it.")
def generate(prompt: str | None, system: str | None, **flags: Any) -> None:
    """Answer one prompt, or transcribe an audio file."""
    settings, raw, audio = reply_settings(flags), flags["raw"], flags["audio"]
    if raw and system is not None:
        raise ForerunError("--raw skips the chat template, which --system needs; drop one of them.")
    piped = None
    if prompt == "-" or (prompt is None and audio is None and not sys.stdin.isatty()):
        prompt = read_stdin().rstrip("\n")  # as $(cat file) gives it
    elif prompt is not None and audio is None:
        piped = Piped()
    if audio is None and (prompt is None or not (raw or prompt.strip())):
        raise ForerunError("The prompt is empty; give it as an argument or on stdin.")
    loading = TerminalModelFlags.read(flags)
    with trace_file(flags["trace_path"]) as write_trace, Model(frontend := loading.load()) as model:
        if piped is not None:
            prompt = piped.before(prompt or "", raw=raw)
        messages = [*opening(system), {"role": "user", "content": prompt or ""}]
        stream = model.stream(prompt if system is None else messages, **settings)
        _, whole = print_reply(stream, flags)
        write_trace(frontend.pair, stream.reply)
    if not whole:
        raise click.exceptions.Exit(130)
    if piped is not None:
        piped.require_none_late()
