"""Which line of a CSV file is its header, and what separates its cells.

Nothing is sniffed from the data. The header is the line that has the columns which the prompt needs.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from forerun.errors import ForerunError
from forerun.tools.batch.tables.names import find_column, listed, matches, no_column

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # ASCII's unit separator. With one column, a comma that has no quotes is still text.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\s]*', re.IGNORECASE)  # tells Excel the delimiter


@dataclass(frozen=True)
class Header:
    number: int  # of its first line
    end: int  # the number of its last line
    names: list[str]  # of all its cells, even the empty ones at the end
    delimiter: str
    is_set_off: bool  # from the lines above, by an empty row or by being wider than they are
    has_title: bool  # some line above it has text
    is_spaced: bool = False  # a space follows each delimiter

    @property
    def width(self) -> int:
        return _width(self.names)


def find_header(path: Path, head: Sequence[str], wanted: Sequence[str]) -> Header:
    """`head` is the file's first lines."""
    told = _SEP_LINE.fullmatch(head[0]) if head else None
    head, delimiters = (["\n", *head[1:]], told[1]) if told else (head, _DELIMITERS)
    rows = {each: list(_rows(head, each)) for each in delimiters}
    if not any(rows.values()):
        raise ForerunError(f"{path} is empty; write a header, and below it a row for each prompt.")
    every = sorted((row for each in rows.values() for row in each), key=attrgetter("number"))
    found = [row for row in every if all(matches(name, row.names) for name in wanted)]
    if not found:
        likely = _likeliest(list(rows.values()))
        missing = next(name for name in wanted if not matches(name, likely.names))
        raise no_column(missing, likely.names, f"Line {likely.number} of {path}")
    header = found[0]
    if not header.is_set_off:
        # It may be a row that happens to hold a column's name.
        raise ForerunError(
            f"Line {header.number} of {path} has {wanted[0]!r:.60}, but lies in a table with the columns "
            f"{listed(_likeliest([rows[header.delimiter]]).names)}; name one of those in --prompt-template, "
            "or delete the lines above the header."
        )
    for other in found:
        if other.width > header.width and (header.width == 1 or other.delimiter == header.delimiter):
            raise ForerunError(
                f"Line {header.number} or line {other.number} of {path} could be the header; "
                "delete the lines above the header, or put the row's text in quotes."
            )
    for name in wanted:
        find_column(name, header.names, path)
    if len(header.names) == 1:
        return header if told else replace(header, delimiter=_ONE_COLUMN)
    cells = next(csv.reader(head[header.number - 1 :], delimiter=header.delimiter))
    return replace(header, is_spaced=all(cell.startswith(" ") for cell in cells[1:]))


def _rows(head: Sequence[str], delimiter: str) -> Iterator[Header]:
    """Each row that has text, as the header that it would be."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    end = widest = above = 0
    for cells in reader:
        number, end, names = end + 1, reader.line_num, [cell.strip() for cell in cells]
        if width := _width(names):
            yield Header(number, end, names, delimiter, not above or width > widest, has_title=bool(widest))
        widest, above = max(widest, width), width


def _width(names: Sequence[str]) -> int:
    return max((number for number, name in enumerate(names, 1) if name), default=0)


def _likeliest(readings: Sequence[Sequence[Header]]) -> Header:
    """Only for an error's words: the first full row, under the delimiter that gives most rows one length."""
    shapes = Counter((row.delimiter, len(row.names)) for rows in readings for row in rows if row.names[1:])
    first = next(rows for rows in readings if rows)
    for shape, count in shapes.most_common(1):
        if 2 * count > len(first):
            alike = (row for rows in readings for row in rows if (row.delimiter, len(row.names)) == shape)
            return max(alike, key=attrgetter("width"))
    return first[0]
