"""`--trace FILE`: a line of JSON for each round. Users store these files, so the format has a version."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from forerun.errors import ForerunError
from forerun.frontend.reply import Reply
from forerun.loaded import Pair

_VERSION = {"forerun_trace": 1}
_START = json.dumps(_VERSION).encode()[:-1] + b","  # of each line


@contextmanager
def trace_file(path: Path | None) -> Iterator[Callable[[Pair, Reply], None]]:
    """Gives a function that appends a reply's rounds. Nothing that the file holds is ever overwritten."""
    if path is None:
        yield lambda pair, reply: None
        return
    with _writing(path):
        pending = _missing_line_end(path)
        file = path.open("ab", buffering=0)

    def append(pair: Pair, reply: Reply) -> None:
        nonlocal pending
        own = {"time": datetime.now(UTC).isoformat(timespec="microseconds"), "seed": reply.seed}
        shared = {**_VERSION, "model": pair.target.name, "draft": pair.draft.name, **own}
        pending += "".join(json.dumps(shared | asdict(each)) + "\n" for each in reply.trace or ()).encode()
        with _writing(path):
            while pending:  # at once where it can, so that two processes do not mix their lines
                pending = pending[file.write(pending) :]

    with file:
        yield append


def _missing_line_end(path: Path) -> bytes:
    """What must come before a new line, if the last was torn. Any file but a trace is refused."""
    if not path.is_file() or not path.stat().st_size:
        return b""
    with path.open("rb") as file:
        if file.read(len(_START)) != _START:
            raise ForerunError(f"--trace {path} exists, and is no trace of version 1; name a new file.")
        file.seek(-1, os.SEEK_END)
        return b"" if file.read(1) == b"\n" else b"\n"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForerunError(f"Cannot write --trace {path} ({error.strerror}); name another file.") from error
