"""A chat's input: what makes a line a command, and reading lines from a pipe."""

import re
import sys
from collections.abc import Iterator

from forerun.errors import ForerunError
from forerun.files import MAX_CHARACTERS

# One word after the slash, so that a path such as /etc/hosts and a comment such as // or /* stay text.
_SLASHED = re.compile(r"(/+)(\?|[^\W\d][\w-]*!?)(?:\s+(.*))?", re.DOTALL)


def command_in(line: str) -> tuple[str, str] | None:
    """Its name, without the slash, and the rest of the line."""
    found = _SLASHED.fullmatch(line)
    return (found[2].lower(), found[3] or "") if found and found[1] == "/" else None


def unescaped(line: str) -> str:
    """One more slash makes text of a command."""
    return line[1:] if _SLASHED.fullmatch(line) else line


def piped_lines() -> Iterator[str]:
    try:
        while line := sys.stdin.readline(MAX_CHARACTERS + 1):
            if len(line) > MAX_CHARACTERS:
                raise ForerunError(f"A line has more than {MAX_CHARACTERS:,} characters; send a part of it.")
            if line := line.strip().removeprefix("\ufeff").lstrip():
                yield line
    except UnicodeDecodeError as error:
        raise ForerunError(f"The input is not text ({error}); send it as UTF-8.") from error
