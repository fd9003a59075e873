"""Results go to stdout, and all else to stderr. No text may send control codes to the terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from forerun.loading.progress import Progress

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}


def inert(text: str) -> str:
    """The text with its control characters escaped."""
    return text.translate(_CONTROLS)


def note(message: str, style: str = "dim") -> None:
    Console(stderr=True).out(inert(message).replace("\n", " "), style=style, highlight=False)


def fail(message: str) -> None:
    note(f"error: {message}", "red")


def show(text: str, colour: str = "") -> None:
    """A pipe gets the text unescaped. `colour` is an ANSI code."""
    text = inert(text) if sys.stdout.isatty() else text
    print(f"\x1b[{colour}m{text}\x1b[0m" if colour and text else text, end="", flush=True)


@contextlib.contextmanager
def bars() -> Iterator[Callable[[str, int], Callable[[int], None]]]:
    """Gives a function that adds a bar. No thread redraws them, since that would disturb timings."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    drawn = Bars(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )

    due = 0.0

    def add(description: str, total: int) -> Callable[[int], None]:
        task = drawn.add_task(escape(inert(description)), total=total)
        stack.enter_context(drawn)
        return partial(advance, task)

    def advance(task: TaskID, done: int) -> None:
        nonlocal due
        drawn.advance(task, done)
        if time.monotonic() >= due:
            drawn.refresh()
            due = time.monotonic() + 0.1

    with contextlib.ExitStack() as stack:
        yield add


@contextlib.contextmanager
def loading() -> Iterator[Progress]:
    with bars() as add:
        yield Progress(note, add)
