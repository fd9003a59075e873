"""A JSONL file, a line at a time."""

import codecs
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from forerun.errors import ForerunError
from forerun.protocols.bodies import MAX_BODY_BYTES, Json, parse_json

DIGEST_BYTES = 8


@dataclass(frozen=True)
class Place:
    """Where a line starts. Its number counts empty lines too, as an editor does."""

    offset: int = 0
    number: int = 1


_START = Place()


@dataclass(frozen=True)
class Line:
    place: Place
    digest: str
    data: bytes | None  # None if it is too long


@dataclass(frozen=True)
class Span:
    """Lines that follow each other."""

    start: Place
    count: int


def spans_of(lines: Iterable[Line], wanted: Callable[[int], bool]) -> list[Span]:
    """The runs of lines whose indices are wanted."""
    runs = groupby(enumerate(lines), lambda each: wanted(each[0]))
    return [span(line for _, line in run) for taken, run in runs if taken]


def span(lines: Iterator[Line]) -> Span:
    return Span(next(lines).place, 1 + sum(1 for _ in lines))


def read_spans(path: Path, spans: Iterable[Span]) -> Iterator[Line]:
    for each in spans:
        yield from islice(read_lines(path, each.start), each.count)


def read_object(line: Line) -> Json:
    if line.data is None:
        raise ForerunError(f"The line has more than {MAX_BODY_BYTES:,} bytes; shorten it.")
    if line.data.startswith(b"["):
        raise ForerunError('The line starts an array; write one {"prompt": "..."} on each line, and no more.')
    row = parse_json(line.data)
    if not isinstance(row, dict):
        raise ForerunError('The line is no JSON object; write one {"prompt": "..."} on each line.')
    return row


def digest(data: bytes) -> str:
    """Part of the job file's format."""
    return hashlib.sha256(data.strip()).digest()[:DIGEST_BYTES].hex()


def read_lines(path: Path, start: Place = _START) -> Iterator[Line]:
    """The lines that are not empty, stripped of the white space around them."""
    most = MAX_BODY_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    try:
        # A binary readline would miss the lines that end in CR alone. Latin-1 maps each byte to one
        # character, so offsets stay exact, and a line that is not UTF-8 spoils no other.
        with path.open(encoding="latin-1", newline="") as file:
            if start.offset:  # a pipe cannot seek
                file.seek(start.offset)
            place, piece = start, ""
            while text := file.readline(most):
                cut_crlf = text == "\n" and piece.endswith("\r")  # the limit fell between the two
                # Files that were joined have a byte-order mark in their middle.
                data = text.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
                too_long = len(data) > MAX_BODY_BYTES or (len(text) == most and text[-1] not in "\r\n")
                if data or too_long:
                    yield Line(place, digest(data), None if too_long else data)
                size, piece = len(text), text
                while piece and piece[-1] not in "\r\n":
                    piece = file.readline(most)
                    size += len(piece)
                place = Place(place.offset + size, place.number + (not cut_crlf))
    except OSError as error:
        raise ForerunError(f"Cannot read {path} ({error.strerror}); give a JSONL file.") from error
