"""A SentencePiece model of the Unigram kind, in the terms of tokenizer.json.

The file is a protobuf message. Its few fields are read here, since a protobuf library would need the schema.
"""

import base64
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forerun.errors import UnsupportedError

# Each word starts with a mark in place of its space, and so does a text's first word.
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}

_MAX_BYTES = 1 << 26  # mT5's file, with 250,000 pieces, has 4 MiB
_NOT_WHOLE = "it is not a whole SentencePiece model"
# The numbers of fields and of values in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _PIECE_TYPE = 1, 2, 3
_MODEL_TYPE, _UNIGRAM = 3, 1
_CHARACTER_MAP = 2
_UNKNOWN, _CONTROL = 2, 3
# Protobuf's wire types.
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def describe_unigram(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    fields = list(_fields(path.read_bytes()))
    sections = dict(fields)
    # The normalizer is written after the pieces, so a file that was cut between two pieces lacks it.
    if not {_PIECES, _TRAINER, _NORMALIZER} <= sections.keys():
        raise ValueError(_NOT_WHOLE)
    if dict(_fields(sections[_TRAINER])).get(_MODEL_TYPE, _UNIGRAM) != _UNIGRAM:
        raise UnsupportedError(f"{path} is not a Unigram model, so the cpu engine needs a tokenizer.json")

    vocabulary, added, unknown = [], [], None
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for token, piece in enumerate(dict(_fields(value)) for number, value in fields if number == _PIECES):
        text = piece[_TEXT].decode()
        vocabulary.append((text, *struct.unpack("<f", piece.get(_SCORE, bytes(4)))))
        if piece.get(_PIECE_TYPE) == _UNKNOWN:
            unknown = token
        if piece.get(_PIECE_TYPE) in (_UNKNOWN, _CONTROL):
            added.append({"id": token, "content": text, "special": True, **flags})
    if unknown is None:
        raise ValueError("it has no piece for unknown characters")
    characters = base64.b64encode(dict(_fields(sections[_NORMALIZER])).get(_CHARACTER_MAP, b"")).decode()
    return {
        "added_tokens": added,
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": characters} if characters else None,
        "pre_tokenizer": METASPACE,
        "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": unknown},
        "decoder": METASPACE,
    }


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value: an integer for a varint, and bytes for the rest."""
    place = 0
    while place < len(message):
        key, place = _varint(message, place)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            value, place = _varint(message, place)
            yield number, value
            continue
        size, place = _varint(message, place) if wire_type == _SIZED else (_FIXED_SIZES.get(wire_type), place)
        if size is None or place + size > len(message):
            raise ValueError(_NOT_WHOLE)
        yield number, message[place : place + size]
        place += size


def _varint(message: bytes, place: int) -> tuple[int, int]:
    """Its value, and the place after it."""
    value = 0
    for index, byte in enumerate(message[place : place + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, place + index + 1
    raise ValueError(_NOT_WHOLE)
