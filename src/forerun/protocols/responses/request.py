"""A request's fields, as a chat's messages and settings. Nothing here needs the model.

This API's own fields are not in the common table, since names such as `input` and `text` are also
a data set's columns, which a batch ignores.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError, must_be, unsupported
from forerun.protocols.bodies import Body, Json, optional, require_only
from forerun.protocols.responses.history import conversation, read_history
from forerun.protocols.responses.stored import OwnResponses, packed
from forerun.protocols.responses.tools import Tools, chat_tool_choice
from forerun.protocols.settings import choice_count, over_defaults, request_settings

HONOURED = ("input", "instructions", "previous_response_id", "store", "include", "text", "truncation")
REFUSED = ("background", "conversation", "context_management", "prompt", "messages")
METADATA = ("max_tool_calls", "access_programs", "background_options", "image", "storage_routing")
MAX_ECHO_BYTES = 4 * 2**20

_ECHOED = ("instructions", "max_output_tokens", "previous_response_id", "metadata", "max_tool_calls")
_LABELS = ("user", "safety_identifier", "prompt_cache_key")
# The members of `reasoning` that a chat lacks, with their values. The first of each is the default.
_REASONING: Mapping[str, tuple[str, ...]] = {
    "context": ("auto", "current_turn", "all_turns"),
    "mode": ("standard",),
    **dict.fromkeys(("summary", "generate_summary"), ("auto", "concise", "detailed")),
}


@dataclass(frozen=True)
class Asked:
    messages: list[Json]
    settings: Json
    tools: Tools
    history: list[bytes]  # the entries that a later request may go on from, which lack the instructions
    echo: Json  # the fields that the response repeats
    encrypted_reasoning: bool


def read_request(body: Body, defaults: Mapping[str, Any], responses: OwnResponses) -> Asked:
    _require_supported(body)
    reasoning, text = (optional(body, name, dict) or {} for name in ("reasoning", "text"))
    chosen = {name: _word(reasoning, name, words, "reasoning.") for name, words in _REASONING.items()}
    include = optional(body, "include", list) or []
    history = read_history(body, responses)
    messages, added_tools = conversation(history, past_reasoning=chosen["context"] != "current_turn")
    if instructions := optional(body, "instructions", str):
        messages.insert(0, {"role": "system", "content": instructions})
    tools = Tools()
    offered = tools.add(optional(body, "tools", list) or [])
    tools.add(added_tools)

    chat = {name: value for name, value in body.items() if name not in (*HONOURED, *REFUSED, *METADATA)}
    chat |= _text_fields(body, text)
    chat["reasoning"] = {name: value for name, value in reasoning.items() if name not in _REASONING}
    chat["tool_choice"] = chat_tool_choice(body.get("tool_choice"))
    if added_tools or body.get("tools") is not None:
        chat["tools"] = list(tools.functions.values())
    if "message.output_text.logprobs" in include:
        chat["logprobs"] = True
    settings = over_defaults(request_settings(chat, "chat", others=HONOURED), defaults)
    if not messages:
        raise ForerunError("input is missing; give it as a text or an array of items.")

    echo = {
        **{name: body.get(name) for name in _ECHOED},
        **{name: optional(body, name, str) for name in _LABELS},
        "tools": offered,
        "tool_choice": body.get("tool_choice") or "auto",
        "text": text | {"format": text.get("format") or {"type": "text"}},
        "reasoning": {"effort": settings.get("reasoning_effort"), "summary": None},
        "truncation": _word(body, "truncation", ("disabled", "auto")),
        "store": optional(body, "store", bool) is not False,
    }
    # A request that waits in the queue keeps them.
    if len(packed(echo | {"instructions": None})) > MAX_ECHO_BYTES:
        raise ForerunError(
            f"tools, metadata and the other fields have over {MAX_ECHO_BYTES >> 20} MiB; send less."
        )
    return Asked(messages, settings, tools, history, echo, "reasoning.encrypted_content" in include)


def across_sessions(body: Body) -> Body:
    """Codex's prompt_cache_key is its session's id. Its installation's keeps users apart as well.

    A key that someone else has chosen, such as a gateway, stays.
    """
    match body:
        case {
            "prompt_cache_key": str(key),
            "client_metadata": {"x-codex-installation-id": str(installation), **ids},
        } if installation and key in (ids.get("session_id"), ids.get("thread_id")):
            return {**body, "prompt_cache_key": ["installation", installation]}
    return body


def _require_supported(body: Body) -> None:
    prewarm = (optional(body, "prompt_cache_options", dict) or {}).get("prewarm")
    refused = {name: body.get(name) for name in REFUSED} | {"prompt_cache_options.prewarm": prewarm}
    for name, value in refused.items():
        if value:
            instead = "input" if name in ("prompt", "messages") else None
            raise unsupported(name, value, " in a response", instead)
    if choice_count(body) > 1:
        raise ForerunError("A response holds one reply; leave out n.")


def _text_fields(body: Body, text: Body) -> Json:
    fields: Json = {}
    require_only(text, "text", "format", "verbosity")
    if form := optional(text, "format", dict):
        if body.get("response_format") is not None:
            raise ForerunError("text.format and response_format mean the same; send only one.")
        fields["response_format"] = form
    # Agents send it unasked, so it cannot be refused. Like an effort, it is the template's to use.
    if (verbosity := _word(text, "verbosity", ("medium", "low", "high"), "text.")) != "medium":
        variables = optional(body, "chat_template_kwargs", dict) or {}
        fields["chat_template_kwargs"] = {"verbosity": verbosity} | variables
    return fields


def _word(fields: Body, name: str, words: tuple[str, ...], prefix: str = "") -> str:
    if (word := fields.get(name) or words[0]) not in words:
        raise must_be(prefix + name, word, " or ".join(map(repr, words)))
    return word
