"""The way in: from a URL and a body to a call."""

from collections.abc import Mapping
from dataclasses import replace

from forerun.api.parts import Parts
from forerun.errors import must_be
from forerun.protocol.bodies import Body, optional, plain_number
from forerun.protocol.call import Call, streaming
from forerun.protocol.chat import Chat
from forerun.protocol.completions import Completions, read_prompts
from forerun.protocol.errors import HttpError
from forerun.protocol.settings import choice_count, common_settings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def count_choices(url: str, body: object) -> int:
    """Without the model, so that a full queue can refuse before any work is done."""
    fields = _checked(url, body)
    return choice_count(fields) * (1 if url == CHAT else len(read_prompts(fields)))


def prepare_call(parts: Parts, url: str, given: object, defaults: Mapping[str, object]) -> Call:
    """`defaults` are the library's settings, for what the body leaves unset. Unknown fields are ignored."""
    body = _checked(url, given)
    settings = {**defaults, **common_settings(body)}
    # Load generators send this to fix a reply's length. A grammar needs its end.
    if optional(body, "ignore_eos", bool) and settings.get("schema") is None and not body.get("tools"):
        parts = replace(parts, end_tokens=frozenset())
    stream = streaming(body, may_draft=url == CHAT)
    if url == CHAT:
        return Call(Chat(parts, body, settings, bool(stream and stream.drafts)), parts.name, stream)
    return Call(Completions(parts, body, settings), parts.name, stream)


def _checked(url: str, body: object) -> Body:
    if url not in (CHAT, COMPLETIONS):
        raise HttpError(404, f"There is no route {url!r:.60}; use {CHAT} or {COMPLETIONS}.")
    if not isinstance(body, dict):
        raise must_be("The body", body, "a JSON object")
    return {name: plain_number(value) for name, value in body.items()}
