"""A JSONL file, a line at a time."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.protocols.bodies import MAX_BODY_BYTES, Json, parse_json

DIGEST_BYTES = 8


@dataclass(frozen=True)
class Line:
    number: int  # it counts empty lines too, as an editor does
    digest: str
    data: bytes | None  # None if it is too long
    is_row: bool = False  # its fields are all columns, as in a table, and none is a setting


def row_line(number: int, row: Json) -> Line:
    """A table's row. Its digest is part of the job file's format."""
    data = json.dumps(row, ensure_ascii=False).encode()
    return Line(number, digest(data), data if len(data) <= MAX_BODY_BYTES else None, is_row=True)


def read_object(line: Line) -> Json:
    if line.data is None:
        raise ForerunError(f"The line has more than {MAX_BODY_BYTES:,} bytes; shorten it.")
    if line.data.startswith(b"["):
        raise ForerunError('The line starts an array; write one {"prompt": "..."} on each line, and no more.')
    row = parse_json(line.data)
    if not isinstance(row, dict):
        raise ForerunError('The line is no JSON object; write one {"prompt": "..."} on each line.')
    try:
        json.dumps([row.get("id"), row.get("custom_id")], allow_nan=False)  # as its record will
    except ValueError as error:
        raise ForerunError(
            "The line's id has a number too large for a float; write it as a string."
        ) from error
    return row


def digest(data: bytes) -> str:
    """Part of the job file's format."""
    return hashlib.sha256(data.strip()).digest()[:DIGEST_BYTES].hex()


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not empty, stripped of the white space around them."""
    most = MAX_BODY_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    try:
        # A binary readline would miss the lines that end in CR alone. Latin-1 maps each byte to one
        # character, so the limit counts bytes, and a line that is not UTF-8 spoils no other.
        with path.open(encoding="latin-1", newline="") as file:
            number, piece = 1, ""
            while text := file.readline(most):
                cut_crlf = text == "\n" and piece.endswith("\r")  # the limit fell between the two
                # Files that were joined have a byte-order mark in their middle.
                data = text.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
                too_long = len(data) > MAX_BODY_BYTES or (len(text) == most and text[-1] not in "\r\n")
                if data or too_long:
                    yield Line(number, digest(data), None if too_long else data)
                piece = text
                while piece and piece[-1] not in "\r\n":
                    piece = file.readline(most)
                number += not cut_crlf
    except OSError as error:
        raise ForerunError(f"Cannot read {path} ({error.strerror}); give a JSONL file.") from error
