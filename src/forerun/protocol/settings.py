"""From the fields of OpenAI's requests to the library's settings, which check the values."""

from forerun.api.settings import whole_number
from forerun.errors import ForerunError
from forerun.protocol.bodies import Body, Json, optional, required

MAX_N = 128

_OPENAI = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "max_tokens")
_OURS = ("top_k", "min_p", "repetition_penalty", "speculate")
_CHAT = ("logprobs", "top_logprobs", "chat_template_kwargs")


def choice_count(body: Body) -> int:
    return 1 if body.get("n") is None else whole_number("n", body["n"], 1, MAX_N)


def common_settings(body: Body) -> Json:
    """Only those that the body sets."""
    settings = {name: body.get(name) for name in (*_OPENAI, *_OURS)}
    if body.get("max_completion_tokens") is not None:
        settings["max_tokens"] = body["max_completion_tokens"]
    if settings["top_p"] == 0:
        settings["top_p"] = 1e-9  # only the best token
    if settings["top_k"] == -1:
        settings["top_k"] = 0  # as the clients of other local servers say "all"
    settings["stop"] = _stop(body.get("stop"))
    if bias := optional(body, "logit_bias", dict):
        settings["logit_bias"] = by_token_id(bias)
    if prediction := optional(body, "prediction", dict):
        settings["prediction"] = _text(prediction.get("content"))
    # An explicit "text" overrides a default schema.
    response_format = optional(body, "response_format", dict)
    return _given(settings) | ({"schema": _schema(response_format)} if response_format else {})


def chat_settings(body: Body) -> Json:
    if body.get("functions"):
        raise ForerunError("functions is the older form of tools; send tools.")
    if "audio" in (optional(body, "modalities", list) or ()):
        raise ForerunError("Forerun answers only in text; leave audio out of modalities.")
    settings = {name: body.get(name) for name in _CHAT}
    if (effort := optional(body, "reasoning_effort", str)) is not None:
        settings["thinking"] = effort != "none"
    tools, choice = optional(body, "tools", list), body.get("tool_choice")
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
            names = {_tool_name(tool) for tool in allowed}
            tools, choice = [tool for tool in tools or () if _tool_name(tool) in names], mode
    parallel = body.get("parallel_tool_calls")
    settings |= {"tools": tools or None, "tool_choice": choice, "parallel_tool_calls": parallel}
    return _given(settings)


def by_token_id(bias: Json) -> dict[int | str, object]:
    """JSON's keys are strings. Those that are no ids stay, for the settings' check to refuse."""
    return {int(key) if key.isdecimal() and len(key) < 20 else key: value for key, value in bias.items()}


def _given(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if value is not None}


def _tool_name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _stop(value: object) -> object:
    """Some clients send an empty string for none."""
    strings = [value] if isinstance(value, str) else value
    return [each for each in strings if each != ""] if isinstance(strings, list) else value


def _text(content: object) -> str:
    """Of a string or a list of parts. Whatever else it is has no text."""
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def _schema(response_format: Body) -> Json | None:
    match response_format.get("type"):
        case "text":
            return None
        case "json_object":
            return {"type": "object"}
        case "json_schema":
            schema = optional(required(response_format, "json_schema", dict), "schema", dict)
            return {"type": "object"} if schema is None else schema
    raise ForerunError("The type of response_format must be 'text', 'json_object' or 'json_schema'.")
