"""What a line asks for. Nothing here needs the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, must_be
from forerun.protocols.bodies import Body, Json, optional, plain_number, required
from forerun.protocols.errors import HttpError
from forerun.protocols.responses.request import read_request as read_response_request
from forerun.protocols.responses.stored import OwnResponses
from forerun.protocols.routes import CHAT, COMPLETIONS, RESPONSES, count_choices
from forerun.protocols.settings import choice_count, line_settings, over_defaults, request_settings
from forerun.settings.call import SETTINGS, checked
from forerun.text.chat.messages import read_messages
from forerun.tools.batch.columns import like_settings, require_no_misplaced_setting, require_no_setting_beside
from forerun.tools.batch.lines import Line
from forerun.tools.batch.tables.names import folded
from forerun.tools.batch.tables.template import Template, prompt_column

_BAD_MESSAGES = '"messages" is not a list of messages; give objects with "role" and "content".'
# Azure leaves out the version, and some tools write the whole address.
_ROUTE = re.compile(
    r"(https?://[^/]+)?/?(openai/(deployments/[^/]+/)?)?(v1/)?"
    r"(?P<name>chat/completions|completions|responses)/?(\?.*)?"
)


@dataclass(frozen=True)
class Defaults:
    """What the command gives every line."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    folder: Path = Path()  # relative paths of audio files start here
    template: Template | None = None


@dataclass(frozen=True)
class Prompted:
    """A plain line."""

    prompt: Any
    settings: Mapping[str, Any]
    has_system: bool = False  # the line has its own system message
    parts: Sequence[str] = ()  # of a prompt that a template made: its own texts and the cells, in turns


@dataclass(frozen=True)
class Posted:
    """A line of an OpenAI batch file."""

    url: str
    body: Mapping[str, Any]


def is_posted(row: Mapping[str, Any]) -> bool:
    """A row of a data set may have a column called url or body beside its prompt."""
    return not {"prompt", "messages", "audio"} & row.keys() and bool({"custom_id", "method"} & row.keys())


def read_line(line: Line, row: Mapping[str, Any], defaults: Defaults) -> Prompted | Posted:
    """`row` is the line's object."""
    if not (line.is_row and line.data):
        return read_request(row, defaults)
    if defaults.template is not None:
        parts = defaults.template.fill(line.data)
        return replace(_prompted({"prompt": "".join(parts)}, defaults), parts=parts)
    column = prompt_column(row, "The row")
    # With no template, such a column may be meant either way.
    for name in like_settings(row, but=[column]):
        raise ForerunError(
            f"The column {name!r:.60} is named like a setting, and a table sets none; rename it, "
            f'give --prompt-template "{{{column}}}" to keep it as data, or write the settings in JSONL.'
        )
    if row[column] is None or not str(row[column]).strip():
        raise ForerunError(f"The row's {column!r} is empty; fill it in.")
    return _prompted({folded(column): row[column]}, defaults)


def read_request(row: Mapping[str, Any], defaults: Defaults) -> Prompted | Posted:
    return _posted(row, defaults) if is_posted(row) else _prompted(row, defaults)


def checked_settings(asked: Prompted | Posted, defaults: Defaults) -> Mapping[str, Any]:
    """Refuses only a line that would fail with every model."""
    if isinstance(asked, Prompted):
        is_ids = isinstance(asked.prompt, list) and all(isinstance(each, int) for each in asked.prompt)
        if isinstance(asked.prompt, list) and asked.prompt and isinstance(asked.prompt[0], dict):
            _require_messages(asked.prompt)
        elif not (isinstance(asked.prompt, str) or is_ids or "audio" in asked.settings):
            raise must_be("The prompt", asked.prompt, "some text, or a list of token ids")
        return asked.settings
    count_choices(asked.url, asked.body)
    body = {name: plain_number(value) for name, value in asked.body.items()}
    return _CHECKS[asked.url](body, defaults.settings)


def _checked_chat(body: Body, defaults: Mapping[str, Any]) -> Json:
    settings = over_defaults(request_settings(body, "chat"), defaults)
    _require_messages(required(body, "messages", list))
    return checked(settings)


def _checked_response(body: Body, defaults: Mapping[str, Any]) -> Json:
    return checked(read_response_request(body, defaults, OwnResponses(None, body)).settings)


def _checked_completion(body: Body, defaults: Mapping[str, Any]) -> Json:
    settings = over_defaults(own := request_settings(body, "completions"), defaults)
    # In a completion, logprobs is a count, and max_tokens may be 0 with echo.
    if (top := settings.pop("logprobs", False)) is not False and "logprobs" in own:
        SETTINGS["top_logprobs"].checked("logprobs", top)
    if optional(body, "echo", bool) and settings.get("max_tokens") == 0:
        del settings["max_tokens"]
    return checked(settings)


_CHECKS = {CHAT: _checked_chat, RESPONSES: _checked_response, COMPLETIONS: _checked_completion}


def _require_messages(messages: list[Any]) -> None:
    if not (messages and all(isinstance(message, dict) for message in messages)):
        raise ForerunError(_BAD_MESSAGES)
    # Any role passes here, since only the chat template knows which ones it takes.
    read_messages(messages, {str(message.get("role")) for message in messages})


def _posted(row: Mapping[str, Any], defaults: Defaults) -> Posted:
    match {"method": "POST", **row}:
        case {"custom_id": str(), "method": "POST", "url": str(url), "body": dict(body)}:
            require_no_setting_beside(row, body)
            if (route := _ROUTE.fullmatch(url)) is None:
                raise HttpError(404, f"A batch has no route {url!r:.60}; use one of {', '.join(_CHECKS)}.")
            url = f"/v1/{route['name']}"
            if isinstance(body.get("messages"), list):
                body = body | {"messages": _with_system(body["messages"], defaults.system)}
            elif (
                url == RESPONSES and not body.get("instructions") and not _takes_no_system(body.get("input"))
            ):
                body = body | {"instructions": defaults.system}
            return Posted(url, body)
    raise ForerunError(
        'A line of an OpenAI batch needs "custom_id" and "url" as strings, "method" as "POST" '
        'and "body" as an object; fix it.'
    )


def _prompted(row: Mapping[str, Any], defaults: Defaults) -> Prompted:
    require_no_misplaced_setting(row)
    settings = _settings(row, defaults)
    prompt, messages, system = row.get("prompt"), row.get("messages"), row.get("system")
    match prompt, messages:
        case None, None if "audio" not in settings:
            raise ForerunError('The line has no prompt; give it "prompt" (text) or "messages" (a list).')
        case str(text), None if text and not settings.get("raw") and (system or defaults.system is not None):
            chat = [{"role": "user", "content": text}]
        case ([dict(), *_] as chat, None) | (None, [dict(), *_] as chat):
            pass
        case _, None if system:
            raise ForerunError(
                '"system" needs messages, or a prompt that is some text and not raw; leave it out.'
            )
        case _, None:
            return Prompted(prompt, settings)
        case None, _:
            raise ForerunError(_BAD_MESSAGES)
        case _:
            raise ForerunError('The line has both "prompt" and "messages"; drop one of them.')
    if not system:  # a data set's empty cell counts as no system message
        return Prompted(_with_system(chat, defaults.system), settings)
    if not isinstance(system, str | list):
        raise must_be("system", system, "a text, or a list of text parts")
    own = {"role": "system", "content": system}
    return Prompted(chat if chat[0] == own else [own, *chat], settings, has_system=True)


def _settings(row: Mapping[str, Any], defaults: Defaults) -> dict[str, Any]:
    if (count := choice_count({name: plain_number(value) for name, value in row.items()})) > 1:
        raise ForerunError(
            f"The line asks for n={count} replies, and its record holds one; "
            "repeat the line, or write it as a line of an OpenAI batch."
        )
    own = line_settings(row) | {name: row[name] for name in ("raw", "audio") if row.get(name) is not None}
    if isinstance(own.get("audio"), str):
        own["audio"] = defaults.folder / own["audio"]
    settings = over_defaults(own, defaults.settings)
    checked(settings)
    return settings


def _with_system(messages: list[Any], system: str | None) -> list[Any]:
    if system is None or _takes_no_system(messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _takes_no_system(messages: object) -> bool:
    """It has one already, or has no messages and must still be refused."""
    match messages:
        case None | [] | [{"role": "system" | "developer"}, *_]:
            return True
    return False
