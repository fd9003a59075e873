"""CSV and TSV. A file whose cells might land in the wrong columns is refused whole."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from forerun.errors import ForerunError
from forerun.protocols.bodies import MAX_BODY_BYTES
from forerun.tools.batch.lines import Line, row_line
from forerun.tools.batch.tables.header import Header, find_header
from forerun.tools.batch.tables.names import distinct

_HEAD_LINES, _HEAD_CHARACTERS = 100, 2**20  # where the header must lie
_NO_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that are not UTF-8


def read_delimited(path: Path, wanted: Sequence[str], warn: Callable[[str], object]) -> Iterator[Line]:
    csv.field_size_limit(MAX_BODY_BYTES + _HEAD_CHARACTERS)
    lines, head, size = _text_lines(path), [], 0
    for line in lines:
        head.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS or len(head) == _HEAD_LINES:
            break
    header = find_header(path, head, wanted)
    if header.has_title:
        warn(f"The header of {path} is on line {header.number}, so the lines above it are left out.")
    keys, names, width = distinct(header.names), header.names, header.width
    in_any_order, count = sorted(names), 0
    for number, cells in _records(path, chain(head[header.end :], lines), header):
        # Files that were joined have their headers in the middle.
        bare = [cell.strip() for cell in cells]
        if not any(bare) or (width > 1 and bare == names):
            continue
        if width > 1 and sorted(bare) == in_any_order:
            raise ForerunError(f"Line {number} of {path} is a header in another order; split the file there.")
        if not width <= len(cells) <= len(names):
            raise ForerunError(
                f"Line {number} of {path} has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has "
                f"{len(names)}; give it as many, and put quotes around a cell that holds "
                f"{header.delimiter!r} or a line break."
            )
        count += 1
        yield row_line(
            number,
            {key: cell for key, name, cell in zip(keys, names, cells, strict=False) if name or cell.strip()},
        )
    if not count:
        raise ForerunError(f"{path} has no rows below its header; add a row for each prompt.")


def _text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_BODY_BYTES + 1), ""), 1):
                if found := _NO_TEXT.search(line):
                    raise ForerunError(
                        f"Line {number} of {path} is not UTF-8 text (byte {ord(found[0]) % 256:#04x}), "
                        'as in a workbook or a file in UTF-16 or Windows-1252; save it as "CSV UTF-8".'
                    )
                if len(line) > MAX_BODY_BYTES:
                    raise _too_long(path, number)
                yield line.lstrip("\ufeff")  # each of several joined files may have a byte-order mark
    except OSError as error:
        raise ForerunError(f"Cannot read {path} ({error.strerror}); give a CSV or TSV file.") from error


def _records(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line."""
    number, size = header.end + 1, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_BODY_BYTES:
                raise _too_long(path, number)
            yield line

    reader = csv.reader(bounded(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    try:
        for cells in reader:
            if header.delimiter == "\t" and _holds_rows(cells):
                raise csv.Error
            yield number, cells
            number, size = header.end + reader.line_num + 1, 0
    except csv.Error as error:
        raise ForerunError(
            f"The row on line {number} of {path} has a quote that is not closed at its cell's end; "
            "put that whole cell in quotes, and write each quote inside it twice."
        ) from error


def _holds_rows(cells: Sequence[str]) -> bool:
    """Many programs write TSV with no quoting, where two stray quotes would swallow the rows between them."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _too_long(path: Path, number: int) -> ForerunError:
    return ForerunError(
        f"The row on line {number} of {path} has more than {MAX_BODY_BYTES:,} characters; "
        "shorten it, or close the quote that it opens."
    )
