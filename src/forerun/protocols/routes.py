"""The way in: from a URL and a body to a call."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from forerun.errors import must_be
from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import Body, optional, plain_number
from forerun.protocols.call import Call, streaming
from forerun.protocols.chat import Chat
from forerun.protocols.completions import Completions, read_prompts
from forerun.protocols.errors import HttpError
from forerun.protocols.settings import choice_count, over_defaults, request_settings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def count_choices(url: str, body: object) -> int:
    """Without the model, so that a full queue can refuse before any work is done."""
    fields = _checked(url, body)
    return choice_count(fields) * (1 if url == CHAT else len(read_prompts(fields)))


def prepare_call(
    frontend: Frontend,
    url: str,
    given: object,
    defaults: Mapping[str, Any],
    *,
    shared: bool = False,
    check: Callable[[], None] = lambda: None,
) -> Call:
    """`defaults` are the library's settings, for what the body leaves unset.

    A `shared` model has other clients too, who must learn nothing from its prefix cache.
    `check` is called between prompts, and raises if the client has left.
    """
    body = _checked(url, given)
    settings = over_defaults(request_settings(body, "chat" if url == CHAT else "completions"), defaults)
    salt = _salt(body) if shared else None
    stream = streaming(body, may_draft=url == CHAT)
    if url == CHAT:
        drafts = bool(stream and stream.drafts)
        return Call(Chat(frontend, body, settings, salt, drafts), frontend.name, stream)
    return Call(Completions(frontend, body, settings, salt, check), frontend.name, stream)


def _salt(body: Body) -> str:
    if optional(body, "cache_prompt", bool) is False:
        return secrets.token_hex()
    owner = [body.get(name) for name in ("cache_salt", "user", "safety_identifier", "prompt_cache_key")]
    # Unlike `dumps`, this lets other threads run while it writes a large value.
    return hashlib.sha256("".join(json.JSONEncoder().iterencode(owner)).encode()).hexdigest()


def _checked(url: str, body: object) -> Body:
    if url not in (CHAT, COMPLETIONS):
        raise HttpError(404, f"There is no route {url!r:.60}; use {CHAT} or {COMPLETIONS}.")
    if not isinstance(body, dict):
        raise must_be("The body", body, "a JSON object")
    return {name: plain_number(value) for name, value in body.items()}
