"""Where a load reports what it is doing."""

import logging
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`say` takes a note. `task` takes a description and a total, and returns a function that advances it."""

    say: Callable[[str], None] = logging.getLogger("forerun").warning
    task: Callable[[str, int], Callable[[int], None]] = lambda description, total: lambda done: None
