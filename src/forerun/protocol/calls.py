"""The way in: from a URL and a body to a call."""

from collections.abc import Mapping
from dataclasses import replace

from forerun.api.parts import Parts
from forerun.errors import ForerunError
from forerun.protocol.bodies import optional
from forerun.protocol.call import Call, streaming
from forerun.protocol.chat import Chat
from forerun.protocol.completions import Completions
from forerun.protocol.errors import HttpError
from forerun.protocol.settings import common_settings

ROUTES: dict[str, type[Chat | Completions]] = {"/v1/chat/completions": Chat, "/v1/completions": Completions}


def prepare_call(parts: Parts, url: str, body: object, defaults: Mapping[str, object] | None = None) -> Call:
    """`defaults` are the library's settings, for what the body leaves unset. Unknown fields are ignored."""
    if url not in ROUTES:
        raise HttpError(404, f"There is no route {url!r:.60}; use {' or '.join(ROUTES)}.")
    if not isinstance(body, dict):
        raise ForerunError(f"The body is {body!r:.60}, but must be a JSON object.")
    settings = {**(defaults or {}), **common_settings(body)}
    # Load generators send this to fix a reply's length. A grammar needs its end.
    if optional(body, "ignore_eos", bool) and settings.get("schema") is None and not body.get("tools"):
        parts = replace(parts, end_tokens=frozenset())
    stream = streaming(body)
    return Call(ROUTES[url](parts, body, settings, bool(stream and stream.drafts)), parts.name, stream)
