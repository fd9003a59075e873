"""From a row's columns to its prompt."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from forerun.errors import ForerunError
from forerun.tools.batch.tables.names import find_column, matches

# Not str.format, where a dot, a bracket or a colon in a column's name would be an expression.
_MARKS = re.compile(r"(\{\{|\}\}|\{[^{}]+\}|[{}])")
_HOW = "write a column as {NAME}, and a brace as {{ or }}"


@dataclass(frozen=True)
class Template:
    text: str
    parts: tuple[str, ...]  # its own texts, with a column's name between each two

    @classmethod
    def parse(cls, text: str) -> Self:
        first, *rest = _MARKS.split(text)
        parts = [first]
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            if mark in ("{{", "}}"):
                parts[-1] += mark[0] + following
            elif len(mark) == 1 or not mark[1:-1].strip() or mark[1:].lstrip().startswith('"'):
                raise ForerunError(
                    f"--prompt-template has a stray brace at {mark + following!r:.40}; {_HOW}."
                )
            else:
                parts += [mark[1:-1], following]
        if len(parts) == 1:
            raise ForerunError(f"--prompt-template {text!r:.60} names no column; {_HOW}.")
        return cls(text, tuple(parts))

    @property
    def names(self) -> tuple[str, ...]:
        return self.parts[1::2]

    def fill(self, row: bytes) -> list[str]:
        """`parts`, with a cell for each name. `row` is a JSON object."""
        # A number keeps the digits that it was written with, as in 12.50.
        values, written = json.loads(row), json.loads(row, parse_float=str)
        columns = [find_column(name, values, "The row") for name in self.names]
        cells = [
            _text(written[name] if isinstance(values[name], float) else values[name]) for name in columns
        ]
        if not any(cell.strip() for cell in cells):
            raise ForerunError(f"The row's {columns[0]!r:.60} is empty; fill it in.")
        parts = list(self.parts)
        parts[1::2] = cells
        return parts


def prompt_column(columns: Collection[str], place: object) -> str:
    """The one that holds the whole prompt, in a table that has no template."""
    is_chat = matches("messages", columns) and not matches("prompt", columns)
    return find_column("messages" if is_chat else "prompt", columns, place)


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
