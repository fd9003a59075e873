"""`forerun generate`"""

import sys
from typing import Annotated

import typer

from forerun.cli.flags import ModelFlags, Raw, ReplyFlags, SettingFlags
from forerun.cli.piped import Piped, read_stdin
from forerun.cli.replies import print_reply
from forerun.errors import ForerunError
from forerun.frontend.audio import read_audio
from forerun.model import Model


def generate(
    loading: ModelFlags,
    sampling: SettingFlags,
    output: ReplyFlags,
    prompt: Annotated[str | None, typer.Argument(help="In quotes. Text on stdin comes before it.")] = None,
    raw: Raw = False,
    audio: Annotated[str | None, typer.Option(help="A sound file of up to 30 seconds, for Whisper.")] = None,
) -> None:
    """Answer one prompt, or transcribe one sound."""
    # Read now, so that a bad file does not wait for the model to load.
    sound = None if audio is None else read_audio(audio)
    settings = sampling.settings(raw=raw, audio=sound, **output.settings())
    if raw and output.system is not None:
        raise ForerunError("--raw skips the chat template, which --system needs; drop one of them.")
    piped = None
    if prompt == "-" or (prompt is None and audio is None and not sys.stdin.isatty()):
        prompt = read_stdin().rstrip("\n")  # as $(cat file) gives it
    elif prompt is not None and audio is None:
        piped = Piped()
    if audio is None and (prompt is None or not (raw or prompt.strip())):
        raise ForerunError("The prompt is empty; give it as an argument or on stdin.")
    with Model(loading.load(speculate=output.speculate)) as model:
        if piped is not None:
            prompt = piped.before(prompt or "", raw=raw)
        messages = [*output.opening(), {"role": "user", "content": prompt or ""}]
        stream = model.stream(prompt if output.system is None else messages, **settings)
        _, whole = print_reply(stream, output, tools="tools" in settings)
    if not whole:
        raise typer.Exit(130)
    if piped is not None:
        piped.require_none_late()
