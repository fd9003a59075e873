"""Text on stdin, beside a prompt that is an argument."""

import fcntl
import os
import select
import sys
import time

from forerun.cli import terminal
from forerun.errors import ForerunError
from forerun.files import read_text

_SECONDS = 3.0


def read_stdin() -> str:
    return read_text(sys.stdin.buffer, "The prompt")


class Piped:
    """A slow writer looks just like a pipe that a parent has left open.

    So a pipe has until the model is loaded, and at least a few seconds, to bring its first byte.
    """

    def __init__(self) -> None:
        self._text = ""
        # nohup leaves a stdin that is open only for writing.
        readable = fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        self._pending = readable and not sys.stdin.isatty()
        self._deadline = time.monotonic() + _SECONDS
        self._read(0)  # a bad file need not wait for the model

    def before(self, prompt: str, *, raw: bool) -> str:
        self._read(self._deadline - time.monotonic())
        if self._pending:
            terminal.note("No text has come on stdin, so the argument is the whole prompt.")
        if raw:
            return self._text + prompt
        return "\n\n".join(text for text in (self._text.rstrip("\n"), prompt) if text.strip())

    def require_none_late(self) -> None:
        if self._pending and _is_ready(0) and sys.stdin.buffer.read(1):
            raise ForerunError(
                "Text came on stdin after the reply had begun, so the model never read it; "
                "save it to a file, and redirect that."
            )

    def _read(self, seconds: float) -> None:
        if self._pending and _is_ready(seconds):
            self._text, self._pending = read_stdin(), False


def _is_ready(seconds: float) -> bool:
    """Whether stdin has text, or has ended, within that time."""
    return sys.stdin.seekable() or bool(select.select([sys.stdin], [], [], max(0, seconds))[0])
