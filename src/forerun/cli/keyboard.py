"""Reading a chat's turns, from a person or from a pipe."""

import contextlib
import re
import sys
from collections.abc import Iterator

from forerun.cli import terminal
from forerun.errors import ForerunError

CLEAR = "/clear"
_KEYS = f"Ctrl-C stops a reply, {CLEAR} starts over, and /exit or Ctrl-D leaves."


def read_turns() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # gives `input` editing and history

            # Else each line of a pasted text would be a turn of its own.
            readline.parse_and_bind("set enable-bracketed-paste on")
        terminal.note(_KEYS)
    while True:
        try:
            line = input("\n> " if interactive and sys.stdout.isatty() else "").strip().removeprefix("\ufeff")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise ForerunError(f"The input is not text ({error}); send it as UTF-8.") from error
        except KeyboardInterrupt:
            if not interactive:
                raise
            terminal.note("  (Ctrl-D leaves)")
            continue
        if line == "/exit":
            return
        if interactive and line != CLEAR and re.fullmatch(r"/([a-z]+|\?)", line):
            terminal.note(_KEYS)
        elif line:
            yield line
