"""Sets up the standard streams, so that a closed or failing one changes no result or exit status."""

import io
import os
import sys
from typing import Any


class _Lossy(io.FileIO):
    """Ignores errors in writing to stderr: they are no reason to stop, and could not be reported."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def prepare() -> None:
    """Makes all three streams UTF-8, whatever the locale."""
    # A closed stream's number would go to the next file that is opened, and so would what is written to it.
    # Without stdout a result is lost, so writing to it must still fail.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            opened = os.open(os.devnull, os.O_WRONLY if name == "stderr" else os.O_RDONLY)
            os.set_inheritable(opened, True)
            setattr(sys, name, open(opened, "w" if number else "r", closefd=False))  # noqa: SIM115
    if sys.stderr is sys.__stderr__:
        lossy = io.BufferedWriter(_Lossy(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(lossy, "utf-8", line_buffering=True)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding="utf-8", errors="strict" if stream is sys.stdin else "backslashreplace"
            )


def flush() -> None:
    """Drops output that cannot be written, since Python would otherwise fail on it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
