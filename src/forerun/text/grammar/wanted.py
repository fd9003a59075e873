"""What a call asks a grammar to enforce."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Wanted:
    """An answer that fits `schema`, or calls of `functions`."""

    schema: Mapping[str, Any] | None
    functions: Sequence[Mapping[str, Any]]
    several: bool
    may_think: bool
    inside: str | None  # the kind of region that the prompt has opened
    lazy: bool = False  # any text may come, and only a call that opens in it is enforced
