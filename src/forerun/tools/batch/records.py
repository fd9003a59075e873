"""The lines of the output."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from forerun.api.reply import Reply
from forerun.protocol.errors import error_response
from forerun.tools.batch.asking import is_posted
from forerun.tools.batch.lines import Line


@dataclass(frozen=True)
class Record:
    asked: str  # the digest of its input line
    data: bytes
    failed: bool


def reply_record(line: Line, row: Mapping[str, Any], reply: Reply) -> Record:
    return _record(line, {**_own_id(row), **asdict(reply)}, failed=False)


def response_record(line: Line, row: Mapping[str, Any], status: int, body: Mapping[str, Any]) -> Record:
    key = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{key}", "body": body}
    result = {"id": f"batch_req_{key}", "custom_id": row.get("custom_id"), "response": response}
    return _record(line, {**result, "error": None}, failed=status != 200)


def error_record(line: Line, row: Mapping[str, Any], error: BaseException) -> Record:
    """`row` is empty where the line could not be read."""
    status, body = error_response(error)
    number, details = line.place.number, body["error"]
    if is_posted(row):
        numbered = {**details, "message": f"Line {number}: {details['message']}"}
        return response_record(line, row, status, {"error": numbered})
    brief = {"code": details["code"] or details["type"], "message": details["message"]}
    return _record(line, {**_own_id(row), "line": number, "error": brief}, failed=True)


def _own_id(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": row["id"]} if "id" in row else {}


def _record(line: Line, fields: Mapping[str, Any], *, failed: bool) -> Record:
    return Record(line.digest, json.dumps(fields).encode(), failed)
