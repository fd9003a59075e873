"""A saved chat: the body of one of OpenAI's chat requests. Users store these files, so it has a version."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.cli.values import MAX_JSON_BYTES, parse_json, read_bytes
from forerun.errors import ForerunError, blaming, brief, must_be, one_line
from forerun.protocols.bodies import plain_number
from forerun.protocols.settings import choice_count, request_settings
from forerun.settings.call import SETTINGS
from forerun.settings.checks import whole_number
from forerun.text.chat.messages import Message, read_messages

_KEY, _VERSION = "forerun_chat", 1
# The others belong to the command that runs, since they decide only what it prints and how fast.
_SAVED = [name for name in SETTINGS if name not in ("logprobs", "top_logprobs", "trace", "speculate")]


@dataclass(frozen=True)
class SavedChat:
    model: str | None
    messages: list[Message]
    settings: dict[str, Any]  # None cancels one


def read_chat(path: Path) -> tuple[SavedChat, bytes | None]:
    """Also gives the file's bytes, if a save would lose nothing that they hold."""
    body = parse_json(str(path), data := read_bytes("/load", str(path)))
    with blaming(str(path)):
        if isinstance(body, list):
            body = {"messages": body}
        if not isinstance(body, dict):
            raise must_be("Its JSON", body, "an object with a list of messages")
        body = {name: plain_number(value) for name, value in body.items()}
        version = body.pop(_KEY, None)
        if version is not None and whole_number(_KEY, version, 1) > _VERSION:
            raise ForerunError(
                f"It is a chat of version {brief(version)}, and this release reads only version {_VERSION}; "
                "upgrade Forerun."
            )
        _encoded(body)  # What could not be saved again is refused now.
        messages, model = body.get("messages"), body.get("model")
        if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise must_be("Its field 'messages'", messages, "a list of objects with a role and a content")
        read_messages(messages, ())
        chat = SavedChat(model if isinstance(model, str) else None, messages, _settings(body))
        if version is not None and body.get("seed") == -1:  # which in a request is a random one
            chat.settings["seed"] = -1
    is_ours = version is not None and body.keys() <= {"model", "messages", *chat.settings}
    return chat, data if is_ours else None


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    """As on the server, a field that would change a reply is honoured or refused."""
    if choice_count(body) > 1:
        raise ForerunError("A chat goes on from one reply; leave out n.")
    return {name: value for name, value in request_settings(body, "chat").items() if name in _SAVED}


def write_chat(path: Path, chat: SavedChat, *, known: bytes | None, force: bool) -> bytes:
    """Without `force`, a file is replaced only if it holds `known`. Gives the bytes that it wrote."""
    own = {name: value for name in _SAVED if (value := chat.settings.get(name)) is not None}
    data = _encoded({_KEY: _VERSION, "model": chat.model, **own, "messages": chat.messages})
    if len(data) > MAX_JSON_BYTES:
        raise ForerunError(f"The chat is larger than {MAX_JSON_BYTES >> 20} MiB, which /load would refuse.")
    try:
        if path.exists() and not path.is_file():
            raise ForerunError(f"{path} is a folder or a device; give the name of a file.")
        if path.exists() and not force and not (known and _holds(path, known)):
            raise ForerunError(
                f"{path} holds something else than this chat's last save; "
                "give another name, or replace it with /save! and its name."
            )
        write_privately(path, data)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise ForerunError(f"Cannot write {path} ({cause}); nothing changed. Give another file.") from error
    return data


def _holds(path: Path, data: bytes) -> bool:
    return path.stat().st_size == len(data) and path.read_bytes() == data


def write_privately(path: Path, data: bytes) -> None:
    """In one step, so that a failure leaves the old file. Only its owner can read the new one."""
    path = path.resolve()  # a link stays one
    number, name = tempfile.mkstemp(prefix=".forerun-", dir=path.parent)
    try:
        with os.fdopen(number, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(number)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _encoded(body: object) -> bytes:
    try:
        return (json.dumps(body, ensure_ascii=False, allow_nan=False, indent=1) + "\n").encode()
    except (ValueError, RecursionError) as error:
        raise ForerunError(f"The chat is not plain JSON in UTF-8 ({one_line(error)}); mend it.") from error
