"""The lines of the output."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from forerun.frontend.reply import Reply
from forerun.protocols.errors import failure_of
from forerun.protocols.openai import OPENAI
from forerun.tools.batch.asking import is_posted
from forerun.tools.batch.lines import Line, digest

# How each kind of record starts. None stands for any value.
_STARTS = [
    ['{"id": ', None, ', "custom_id": ', None, ', "response": {"status_code": '],
    *(
        [*own_id, *rest]
        for own_id in (["{"], ['{"id": ', None, ", "])
        for rest in (['"text": ', None, ', "token_ids": ['], ['"line": ', None, ', "error": {"code": '])
    ),
]


@dataclass(frozen=True)
class Record:
    asked: str  # the digest of its input line
    data: bytes
    failed: bool


def reply_record(line: Line, row: Mapping[str, Any], reply: Reply) -> Record:
    fields = {name: value for name, value in asdict(reply).items() if name != "trace"}  # no line has one
    return _record(line, {**_own_id(row), **fields}, failed=False)


def response_record(line: Line, row: Mapping[str, Any], status: int, body: Mapping[str, Any]) -> Record:
    key = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{key}", "body": body}
    result = {"id": f"batch_req_{key}", "custom_id": row.get("custom_id"), "response": response}
    return _record(line, {**result, "error": None}, failed=status != 200)


def error_record(line: Line, row: Mapping[str, Any], error: BaseException) -> Record:
    """`row` is empty where the line could not be read."""
    failure = failure_of(error)
    number, details = line.place.number, OPENAI.error(failure)["error"]
    if is_posted(row):
        numbered = {**details, "message": f"Line {number}: {details['message']}"}
        return response_record(line, row, failure.status, {"error": numbered})
    brief = {"code": details["code"] or details["type"], "message": details["message"]}
    return _record(line, {**_own_id(row), "line": number, "error": brief}, failed=True)


def gist(record: Record) -> str:
    """A digest of the record and its input line, without the random ids of an OpenAI record."""
    fields = json.loads(record.data)
    said = fields["response"]["body"] if "response" in fields else fields
    return digest(json.dumps([record.asked, said]).encode())


def cut_replies(record: Record) -> int:
    if b'"length"' not in record.data and b'"incomplete"' not in record.data:
        return 0
    fields = json.loads(record.data)
    said = fields["response"]["body"] if "response" in fields else fields
    replies = said.get("choices", [said])
    return sum(
        each.get("finish_reason") == "length" or each.get("status") == "incomplete" for each in replies
    )


def starts_a_record(text: str) -> bool:
    """Whether a record that was torn might have left this."""
    return any(_follows(text, start) for start in _STARTS)


def _follows(text: str, pieces: Sequence[str | None]) -> bool:
    for piece in pieces:
        if piece is None:
            try:
                text = text[json.JSONDecoder().raw_decode(text)[1] :]
            except json.JSONDecodeError as error:
                # The text ends inside the value: in a string, or in a word or an escape.
                return error.msg.startswith("Unterminated") or len(text) - error.pos <= len(r"u0000")
            except (ValueError, RecursionError):
                return False
            if re.fullmatch(r"\.|e[+-]?", text):  # or in a number
                return True
        elif not piece.startswith(text[: len(piece)]):
            return False
        else:
            text = text[len(piece) :]
    return True


def _own_id(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": row["id"]} if "id" in row else {}


def _record(line: Line, fields: Mapping[str, Any], *, failed: bool) -> Record:
    return Record(line.digest, json.dumps(fields, default=list).encode(), failed)
