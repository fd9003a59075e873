"""The lines of the output."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from forerun.errors import ForerunError
from forerun.frontend.reply import Reply
from forerun.protocols.bodies import parse_json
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


def reply_record(line: Line, row: Mapping[str, Any], reply: Reply, *, is_json: bool = False) -> Record:
    fields = {name: value for name, value in asdict(reply).items() if name != "trace"}  # no line has one
    parsed = {"parsed": _answer(reply)} if is_json else {}
    return _record(line, {**_own_id(row), **fields}, parsed | _columns(line, row), failed=False)


def response_record(line: Line, row: Mapping[str, Any], status: int, body: Mapping[str, Any]) -> Record:
    key = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{key}", "body": body}
    result = {"id": f"batch_req_{key}", "custom_id": row.get("custom_id"), "response": response}
    return _record(line, {**result, "error": None}, {}, failed=status != 200)


def error_record(line: Line, row: Mapping[str, Any], error: BaseException) -> Record:
    """`row` is empty where the line could not be read."""
    failure = failure_of(error)
    number, details = line.number, OPENAI.error(failure)["error"]
    if not line.is_row and is_posted(row):
        numbered = {**details, "message": f"Line {number}: {details['message']}"}
        return response_record(line, row, failure.status, {"error": numbered})
    brief = {"code": details["code"] or details["type"], "message": details["message"]}
    return _record(line, {**_own_id(row), "line": number, "error": brief}, _columns(line, row), failed=True)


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


def _columns(line: Line, row: Mapping[str, Any]) -> dict[str, str]:
    return {"columns": line.data.decode("utf-8-sig")} if line.is_row and line.data and row else {}


def _answer(reply: Reply) -> str:
    """A reply that was cut off may be JSON all the same, as the start of a number is."""
    try:
        parse_json(reply.text.encode())
    except ForerunError:
        return "null"
    return reply.text.strip() if reply.finish_reason == "stop" else "null"


def _record(line: Line, fields: Mapping[str, Any], written: Mapping[str, str], *, failed: bool) -> Record:
    """`written` has fields that are JSON already. Parsing them would round their numbers."""
    more = "".join(f', "{name}": {_one_ascii_line(text)}' for name, text in written.items())
    return Record(line.digest, f"{json.dumps(fields, default=list)[:-1]}{more}}}".encode(), failed)


def _one_ascii_line(text: str) -> str:
    """In valid JSON, line breaks and tabs lie outside the strings, and all other such characters inside."""
    return re.sub("[^ -~]+", lambda found: json.dumps(found[0])[1:-1], re.sub(r"[\t\r\n]", " ", text))
