"""What a line asks for. Nothing here needs the model."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from forerun.api.settings import Settings, checked
from forerun.errors import ForerunError, must_be
from forerun.protocol.bodies import plain_number, required
from forerun.protocol.routes import CHAT, COMPLETIONS, count_choices
from forerun.protocol.settings import by_token_id, request_settings

_SETTINGS = tuple(Settings.__annotations__)
_FIELDS = ("id", "prompt", "messages", *_SETTINGS)
_ANY_VOCABULARY = 2**24
# Azure leaves out the version, and some tools write the whole address.
_ROUTE = re.compile(
    r"(https?://[^/]+)?/?(openai/(deployments/[^/]+/)?)?(v1/)?(?P<chat>chat/)?completions/?(\?.*)?"
)


@dataclass(frozen=True)
class Defaults:
    """What the command gives every line."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    folder: Path = Path()  # where the paths of sounds start


@dataclass(frozen=True)
class Prompted:
    prompt: Any
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Posted:
    """A line of an OpenAI batch file."""

    url: str
    body: Mapping[str, Any]


def is_posted(row: Mapping[str, Any]) -> bool:
    """A row of a data set may have a column called url or body beside its prompt."""
    return not {"prompt", "messages", "audio"} & row.keys() and bool({"custom_id", "method"} & row.keys())


def unread_fields(row: Mapping[str, Any]) -> list[str]:
    return [] if is_posted(row) else [name for name in row if name not in _FIELDS]


def read_request(row: Mapping[str, Any], defaults: Defaults) -> Prompted | Posted:
    return _posted(row, defaults) if is_posted(row) else _prompted(row, defaults)


def require_sound(asked: Prompted | Posted, defaults: Defaults) -> None:
    """Refuses what no model would answer."""
    match asked:
        case Posted(url, body):
            count_choices(url, body)
            if url == CHAT:
                required(body, "messages", list)
            # Only an echo may ask for no token.
            checked(
                {
                    **request_settings(
                        {name: plain_number(body[name]) for name in body},
                        "chat" if url == CHAT else "completions",
                    ),
                    "max_tokens": None,
                },
                _ANY_VOCABULARY,
            )
        case Prompted(prompt, settings) if "audio" not in settings:
            if not isinstance(prompt, str | list):
                raise must_be("The prompt", prompt, "some text, or a list of token ids")


def _posted(row: Mapping[str, Any], defaults: Defaults) -> Posted:
    match {"method": "POST", **row}:
        case {"custom_id": str(), "method": "POST", "url": str(url), "body": dict(body)}:
            if isinstance(body.get("messages"), list):
                body = body | {"messages": _opened(body["messages"], defaults.system)}
            if route := _ROUTE.fullmatch(url):
                url = CHAT if route["chat"] else COMPLETIONS
            return Posted(url, body)
    raise ForerunError(
        'A line of an OpenAI batch needs "custom_id" and "url" as strings, "method" as "POST" '
        'and "body" as an object; fix it.'
    )


def _prompted(row: Mapping[str, Any], defaults: Defaults) -> Prompted:
    for name in unread_fields(row):
        if meant := _meant(name):
            raise ForerunError(f"There is no field {name!r:.60}; did you mean {meant}?")
    own = {name: plain_number(row[name]) for name in _SETTINGS if row.get(name) is not None}
    if isinstance(bias := own.get("logit_bias"), dict):
        own["logit_bias"] = by_token_id(bias)
    if isinstance(own.get("audio"), str):
        own["audio"] = defaults.folder / own["audio"]
    settings = {**defaults.settings, **own}
    checked(settings, _ANY_VOCABULARY)

    match row.get("prompt"), row.get("messages"):
        case None, None if "audio" not in own:
            raise ForerunError('The line has no prompt; give it "prompt" (text) or "messages" (a list).')
        case str(text), None if text and defaults.system is not None and not settings.get("raw"):
            return Prompted(_opened([{"role": "user", "content": text}], defaults.system), settings)
        case ([dict(), *_] as messages, None) | (None, [dict(), *_] as messages):
            return Prompted(_opened(messages, defaults.system), settings)
        case prompt, None:
            return Prompted(prompt, settings)
        case None, _:
            raise ForerunError('"messages" is no list of messages; give objects with "role" and "content".')
    raise ForerunError('The line has both "prompt" and "messages"; drop one of them.')


@lru_cache(256)
def _meant(name: str) -> str | None:
    """A misspelt setting must not pass for a column of the user's own."""
    spelling = name.lower().replace("-", "_")
    return next(iter(difflib.get_close_matches(spelling, _FIELDS[1:], 1, cutoff=0.82)), None)


def _opened(messages: list[Any], system: str | None) -> list[Any]:
    match messages:
        case [] | [{"role": "system" | "developer"}, *_]:
            return messages
    return messages if system is None else [{"role": "system", "content": system}, *messages]
