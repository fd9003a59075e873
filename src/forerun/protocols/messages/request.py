"""A request, as the body of the chat that asks for the same."""

import re
from contextlib import suppress

from forerun.errors import ForerunError, must_be, unsupported
from forerun.protocols.bodies import Body, Json, optional, parse_json, plain_number, require_only
from forerun.protocols.messages.conversation import Conversation
from forerun.protocols.messages.tools import Tools
from forerun.settings.checks import whole_number

TRANSLATED = {
    *("messages", "system", "tools", "tool_choice", "mcp_servers"),
    *("thinking", "output_config", "output_format", "metadata"),
}
METADATA = {
    *("model", "betas", "billing_policy", "cache_control", "diagnostics", "inference_geo", "service_tier"),
    *("fallback_credit_token", "fallbacks", "server_timeout_minutes", "speed"),
    *("user_profile_id", "workspace_id"),
}
_KEEP = [{"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})]
# Each with the values that ask for nothing. The last ones are a chat's, for which a message has no place.
REFUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("compaction", "container", "thread"), ()),
    "context_management": ({}, {"edits": []}, *_KEEP),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("n", "n_cmpl", "num_return_sequences"), (1,)),
    **dict.fromkeys(("logprobs", "top_logprobs"), (0,)),
}
_SESSION = re.compile(r"_session_[0-9a-f-]{36}\Z")


def as_chat(body: Body) -> Json:
    """Any other field stays as it is, and so means what it does in a chat."""
    for name, off in REFUSED.items():
        if body.get(name) not in (None, *off):
            raise unsupported(name, body[name])
    tools = Tools(body)
    conversation = Conversation(body, tools)
    own = {
        "messages": conversation.messages,
        "continue_final_message": conversation.continues or None,
        "user": _user(optional(body, "metadata", dict) or {}),
        **tools.fields(optional(body, "tool_choice", dict)),
        **_thinking(body),
        **_output(body, conversation.effort),
    }
    read = TRANSLATED | METADATA | REFUSED.keys()
    chat = {name: value for name, value in body.items() if name not in read and value is not None}
    for name, value in own.items():
        if value is not None and chat.setdefault(name, value) != value:
            raise ForerunError(f"{name} differs from what the request's other fields say; leave it out.")
    return chat


def shows_thinking(body: Body) -> bool:
    return (optional(body, "thinking", dict) or {}).get("display") in (None, "summarized")


def _thinking(body: Body) -> Json:
    match thinking := optional(body, "thinking", dict):
        case None:
            return {}
        case {"type": "enabled"}:
            require_only(thinking, "thinking", "type", "budget_tokens", "display", "block_binding")
            budget = whole_number("thinking.budget_tokens", plain_number(thinking.get("budget_tokens")), 0)
            return {"thinking": True, "thinking_budget": budget}
        case {"type": "adaptive" | "disabled" | "between_tools" as kind}:
            require_only(thinking, "thinking", "type", "display", "block_binding")
            return {"thinking": kind == "adaptive"}
    raise must_be("thinking", thinking, "of type 'enabled', 'adaptive', 'disabled' or 'between_tools'")


def _output(body: Body, effort: object) -> Json:
    config = optional(body, "output_config", dict) or {}
    require_only(config, "output_config", "effort", "format")
    form, older = optional(config, "format", dict), optional(body, "output_format", dict)
    if form and older:
        raise ForerunError("output_format is the older name of output_config.format; send only one.")
    match form := form or older:
        case None:
            schema = None
        case {"type": "json_schema", "schema": dict(schema)}:
            pass
        case _:
            raise must_be("output_config.format", form, "of type 'json_schema', with a schema")
    return {"reasoning_effort": effort or config.get("effort"), "schema": schema}


def _user(metadata: Body) -> object:
    """Claude Code's ids also name the session. Without it, a user's next session finds the opening cached."""
    if (user := optional(metadata, "user_id", str)) is None:
        return None
    with suppress(ForerunError):
        match parse_json(user.encode(errors="replace")):
            case {"device_id": str(device), "session_id": _, **rest} if device:
                return [device, rest.get("account_uuid")]
    return _SESSION.sub("", user) if "_account_" in user else user
