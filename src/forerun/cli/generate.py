"""`forerun generate`"""

import sys
from typing import Annotated

import typer

from forerun.api.audio import read_audio
from forerun.api.model import Model
from forerun.cli.flags import ModelFlags, ReplyFlags, SettingFlags
from forerun.cli.replies import print_reply
from forerun.errors import ForerunError


def generate(
    loading: ModelFlags,
    sampling: SettingFlags,
    output: ReplyFlags,
    prompt: Annotated[str | None, typer.Argument(help="Read from stdin if it is left out, or is -.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    audio: Annotated[str | None, typer.Option(help="A sound file of up to 30 seconds, for Whisper.")] = None,
) -> None:
    """Answer one prompt, or transcribe one sound."""
    # Read now, so that a bad file does not wait for the model to load.
    sound = None if audio is None else read_audio(audio)
    settings = sampling.settings(raw=raw, audio=sound, **output.settings())
    if raw and output.system is not None:
        raise ForerunError("--raw skips the chat template, which --system needs; drop one of them.")
    if prompt == "-" or (prompt is None and audio is None and not sys.stdin.isatty()):
        prompt = _read_stdin()
    if audio is None and (not prompt or (prompt.isspace() and not raw)):
        raise ForerunError("The prompt is empty; give it as an argument or on stdin.")
    messages = [*output.opening(), {"role": "user", "content": prompt or ""}]
    with Model(loading.load(speculate=output.speculate)) as model:
        _, whole = print_reply(
            model.stream(prompt if output.system is None else messages, **settings), output
        )
    if not whole:
        raise typer.Exit(130)


def _read_stdin() -> str:
    """Less the line ends at its end, as the shell's $(cat file) would give it."""
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            return stdin.read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise ForerunError(f"The prompt is not UTF-8 text ({error}); save it as UTF-8.") from error
