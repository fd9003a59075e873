"""From a request's fields, in any server's spelling, to the library's settings, which check the values."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from forerun.errors import ForerunError, must_be
from forerun.protocols.bodies import Body, Json, optional, plain_number
from forerun.protocols.formats import constraint_settings
from forerun.settings.call import SETTINGS
from forerun.settings.checks import real_number, whole_number
from forerun.settings.constraints import CONSTRAINTS
from forerun.settings.declaration import Place
from forerun.settings.fields import FIELDS, require_met
from forerun.settings.schemas import named
from forerun.text.chat.effort import BUDGETS

MAX_N = 128
MAX_FIELDS = 512

_NO_LIMIT = 2**31  # like any max_tokens, it is lowered to what the context has left
_COUNTS = ("n", "n_cmpl", "num_return_sequences")
_READ_ELSEWHERE = ("raw", "audio", *CONSTRAINTS)
_SETTINGS = {
    **{name: f.setting for name, f in FIELDS.items() if f.setting and f.setting not in _READ_ELSEWHERE},
    "reasoning.effort": "reasoning_effort",
    "reasoning.enabled": "thinking",
    "reasoning.max_tokens": "thinking_budget",
    "thinking.budget_tokens": "thinking_budget",
}
_NO_JSON = ("choices", "regex", "grammar")
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
# These are fields of some servers, but in a batch's line they are more often a data set's columns.
_COLUMNS = ("options", "format", "reasoning", "constraints", "choices", "regex", "grammar", "ebnf")


def request_settings(body: Body, place: Place, others: Collection[str] = ()) -> Json:
    """The settings that the body sets. A value of None cancels the command's default.

    `others` are the fields that the route reads itself, and has taken out.
    """
    if len(body) > MAX_FIELDS:
        raise ForerunError(f"The body has over {MAX_FIELDS} fields; send fewer.")
    for name in (name for name, value in body.items() if value is not None and name not in FIELDS):
        known = _BY_LETTERS | {_letters(other): other for other in others}
        for similar in difflib.get_close_matches(_letters(name[:80]), known, 1, cutoff=0.88):
            raise ForerunError(f"There is no field {name!r:.60}; did you mean {known[similar]}?")
    return _settings(body, place)


def line_settings(row: Body) -> Json:
    """The settings of a batch's plain line. The caller reads its prompt, `system`, `raw`, `audio` and `n`."""
    return _settings({name: plain_number(value) for name, value in row.items() if is_field(name)}, "line")


def over_defaults(own: Json, defaults: Mapping[str, Any]) -> Json:
    """A body's settings overrule the command's, even under another name, as num_beams does temperature."""
    settings = {**defaults, **own}
    variables = own.get("chat_template_kwargs", {})
    if "chat_template_kwargs" in own:
        settings["chat_template_kwargs"] = defaults.get("chat_template_kwargs", {}) | variables
    if "thinking" not in own and settings.keys() & {"thinking", "reasoning_effort"}:
        if isinstance(switch := variables.get("enable_thinking"), bool):
            settings["thinking"] = switch
        elif "reasoning_effort" in own:
            settings["thinking"] = None
    effort = str(own.get("reasoning_effort"))
    is_overruled = effort == "none" and settings.get("thinking")
    if "thinking_budget" in defaults.keys() - own.keys() and effort in BUDGETS and not is_overruled:
        settings["thinking_budget"] = min(BUDGETS[effort], defaults["thinking_budget"])
    if any(own.get(name) for name in _NO_JSON):
        settings |= {name: own.get(name) for name in ("tools", "tool_choice", "num_beams")}
    elif own.get("tools") and own.get("tool_choice") != "none":
        settings |= dict.fromkeys(_NO_JSON)
    if own.get("num_beams", 1) != 1:
        settings["temperature"] = own.get("temperature")
    elif own.get("temperature"):
        settings["num_beams"] = 1
    return settings


def is_field(name: str) -> bool:
    """Whether a batch's line reads this name as a field. Any other name is a column of the user's own."""
    return name in FIELDS and name not in _COLUMNS


def choice_count(body: Body) -> int:
    counts = {
        name: whole_number(name, body[name], 1, MAX_N) for name in _COUNTS if body.get(name) is not None
    }
    if len(set(counts.values())) > 1:
        raise ForerunError(f"{' and '.join(counts)} differ; send only one.")
    return max(counts.values(), default=1)


def _letters(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


_BY_LETTERS = {_letters(name): name for name, field in FIELDS.items() if field.verdict == "honoured"}


def _settings(body: Body, place: Place) -> Json:
    given = {name: value for name, value in body.items() if value is not None}
    if "max_completion_tokens" in given:
        given.pop("max_tokens", None)  # OpenAI's older name, which some clients still fill in
    raw = place == "completions"
    read = {name: given[name] for name in given.keys() & FIELDS.keys() if place in FIELDS[name].places}
    own = {name: read[name] for name in sorted(read) if name in _SETTINGS}
    settings = _renamed(own | _reasoning(read) | _thinking(read)) | constraint_settings(body)
    # An unsupported field passes if it only asks for what happens anyway.
    holds: Json = {"best_of": choice_count(body), "raw": raw, "add_special_tokens": raw}
    if all(settings.get(name, off) == off for name, off in _PENALTIES.items()):
        holds["repeat_last_n"] = given.get("repeat_last_n")
    if not settings.get("grammar"):
        holds["grammar_lazy"] = given.get("grammar_lazy")
    require_met({name: value for name, value in given.items() if value != holds.get(name)}, place)
    if choice_count(body) > 1 and settings.get("num_beams", 1) != 1:
        raise ForerunError("Beam search gives only its best reply; leave out n, or num_beams.")

    if (sample := optional(body, "do_sample", bool)) is False:
        settings["temperature"] = 0
    elif sample and "temperature" not in settings:
        raise ForerunError("do_sample needs a temperature beside it; send one.")
    return settings if raw else _allowed_tools(settings) | _template_variables(body)


def _renamed(fields: Body) -> Json:
    settings: Json = {}
    names: dict[str, str] = {}
    for name, given in fields.items():
        if (setting := _SETTINGS[name]) == "thinking_budget" and given == -1:  # as if it were left out
            continue
        value = _READERS[setting](given) if setting in _READERS else given
        if settings.setdefault(setting, value) != value:
            raise ForerunError(f"{names[setting]} and {name} mean the same and differ; send only one.")
        names[setting] = name
        if name != setting and value not in (None, 0):  # a completion with echo may have max_tokens=0
            SETTINGS[setting].checked(name, value)
    return settings


def _logit_bias(value: object) -> object:
    """OpenAI's object, or llama.cpp's pairs, which add up."""
    if isinstance(value, dict):
        # JSON's keys are strings. Those that are not ids stay as they are, and the check refuses them.
        return {int(key) if key.isdecimal() and len(key) < 20 else key: bias for key, bias in value.items()}
    if not isinstance(value, list):
        return value
    biases: dict[int, float] = {}
    for pair in value:
        match pair:
            case [int(token), int() | float() as bias] if bias is not True and not isinstance(token, bool):
                banned = bias is False or biases.get(token) is False
                added = 0 if banned else real_number(f"logit_bias[{token}]", bias, -100, 100)
                biases[token] = False if banned else biases.get(token, 0) + added
            case _:
                raise must_be("Each item of logit_bias", pair, "a token id with a number, or with false")
    return biases


def _stop(value: object) -> object:
    """Some clients send an empty string for none."""
    strings = [value] if isinstance(value, str) else value
    return [each for each in strings if each != ""] if isinstance(strings, list) else value


def _prediction(value: object) -> str:
    match value:
        case str(text) | {"content": str(text)}:
            return text
        case {"content": list(parts)} if all(isinstance(part, dict) for part in parts):
            return "".join(optional(part, "text", str) or "" for part in parts)
    raise must_be("prediction", value, "a text, or an object whose content is a text or a list of parts")


_READERS: dict[str, Callable[[Any], object]] = {
    "max_tokens": lambda count: _NO_LIMIT if count in (-1, -2) else count,
    "seed": lambda seed: None if seed == -1 else seed,
    "top_k": lambda count: 0 if count == -1 else count,
    "top_p": lambda mass: 1e-9 if mass == 0 else mass,  # only the best token
    "tools": lambda tools: None if tools == [] else tools,
    "logit_bias": _logit_bias,
    "stop": _stop,
    "bad_words": _stop,
    "prediction": _prediction,
}


def _reasoning(body: Body) -> Json:
    """The members of the `reasoning` object, as fields of their own."""
    members = {
        f"reasoning.{name}": plain_number(value)
        for name, value in (optional(body, "reasoning", dict) or {}).items()
    }
    for name, value in members.items():
        if value and name not in _SETTINGS:
            raise ForerunError(f"Forerun does not support {name:.60}; leave it out.")
    given = {name: value for name, value in members.items() if name in _SETTINGS and value is not None}
    # In this spelling a budget alone also asks for thinking.
    return given | {"reasoning.enabled": True} if given.keys() == {"reasoning.max_tokens"} else given


def _thinking(body: Body) -> Json:
    """Likewise for Anthropic's object."""
    match value := body.get("thinking"):
        case {"type": "enabled" | "disabled" as switch, **rest}:
            budget = plain_number(rest.pop("budget_tokens", None))
            if not any(rest.values()):
                bound = {} if budget is None else {"thinking.budget_tokens": budget}
                return {"thinking": switch == "enabled", **bound}
    if isinstance(value, dict):
        raise must_be(
            "thinking", value, "true, false, or a type of 'enabled' or 'disabled' and budget_tokens"
        )
    return {}


def _allowed_tools(settings: Json) -> Json:
    """The others leave the prompt. A model that saw them would be forced into a call that it did not mean."""
    match settings:
        case {
            "tools": list(tools),
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}},
        }:
            known, names = {*map(named, tools)} - {None}, {*map(named, allowed)}
            for tool in (tool for tool in allowed if named(tool) not in known):
                raise must_be("An allowed tool", named(tool) or tool, "a function among the tools")
            tools = [tool for tool in tools if named(tool) in names]
            return settings | {"tools": tools or None, "tool_choice": mode}
    return settings


def _template_variables(body: Body) -> Json:
    own = {
        "add_generation_prompt": optional(body, "add_generation_prompt", bool),
        "documents": optional(body, "documents", list) or None,
    }
    variables = {name: value for name, value in own.items() if value is not None}
    given = optional(body, "chat_template_kwargs", dict) or {}
    return {"chat_template_kwargs": given | variables} if variables else {}
