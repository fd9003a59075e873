"""A call's settings: checked, and filled in from the checkpoint's generation config."""

import difflib
import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from forerun.decoding.processors import ProcessorConfig
from forerun.decoding.sampling import Sampling
from forerun.drafting.function import MAX_GUESSES
from forerun.errors import ForerunError, must_be
from forerun.settings.schemas import checked_schema, checked_tool_choice, checked_tools, require_chosen_tool

Audio: TypeAlias = str | os.PathLike[str] | ArrayLike | tuple[ArrayLike, int]

_MAX_BEAMS = 32
_MAX_STOPS, _MAX_STOP_LENGTH = 256, 1024
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Settings(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `generate_many`. None is the same as leaving one out."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    seed: int | None
    logprobs: bool | None
    top_logprobs: int | None
    raw: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    schema: Mapping[str, Any] | type | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    speculate: bool | None
    rule: Literal["coupled", "rejection"] | None
    draft_tokens: int | None
    prediction: str | None
    lenience: float | None
    num_beams: int | None
    audio: Audio | None


@dataclass(frozen=True)
class Options:
    """`Settings`, settled."""

    sampling: Sampling
    seed: int
    chat_template_kwargs: Mapping[str, Any]
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    raw: bool = False
    continue_final_message: bool = False
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: str | None = None
    speculate: bool = True
    asks_to_speculate: bool = False  # the call itself has a setting of speculation
    rule: str = "coupled"
    draft_tokens: int | None = None
    prediction: str = ""
    lenience: float = 1.0
    num_beams: int = 1
    audio: object = None
    # Only the server sets these.
    choice: int = 0  # for `n`
    salt: str | None = None  # clients with another one share no prefix
    # Only a checkpoint sets these.
    processor_config: ProcessorConfig | None = None
    max_length: int | None = None  # of the prompt and the reply, where nothing sets max_tokens
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        return () if self.tool_choice == "none" else self.tools

    @property
    def template_variables(self) -> dict[str, Any]:
        # Templates disagree on the name of the switch.
        switches = () if self.thinking is None else ("enable_thinking", "thinking")
        own = {
            "tools": self.offered_tools,
            "reasoning_effort": self.reasoning_effort,
            "continue_final_message": self.continue_final_message,
        }
        return {
            **self.chat_template_kwargs,
            **dict.fromkeys(switches, self.thinking),
            **{name: value for name, value in own.items() if value},
        }


def whole_number(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" * (low > -math.inf)
        raise must_be(name, value, f"a whole number{bounds}")
    return int(value)


def real_number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or value < low
        or not value <= high
        or (above and value == low)
    ):
        raise must_be(
            name, value, f"a number {'above' if above else 'from'} {low} {'up to' if above else 'to'} {high}"
        )
    return float(value)


def _of_type(name: str, value: object, kind: type, expected: str) -> object:
    if not isinstance(value, kind):
        raise must_be(name, value, expected)
    return value


def _one_of(name: str, value: object, words: Sequence[str]) -> object:
    if not isinstance(value, str) or value not in words:
        raise must_be(name, value, f"{', '.join(map(repr, words[:-1]))} or {words[-1]!r}")
    return value


def _stop(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) and each for each in strings):
        raise must_be(name, value, "a string or a list of strings, none of them empty")
    if len(strings) > _MAX_STOPS or any(len(each) > _MAX_STOP_LENGTH for each in strings):
        raise ForerunError(f"{name} takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters.")
    return tuple(strings)


def _stop_tokens(name: str, value: object, vocab_size: int) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | frozenset) or len(value) > _MAX_STOPS:
        raise must_be(name, value, f"a list of up to {_MAX_STOPS} token ids")
    return tuple(whole_number(f"A token id in {name}", token, 0, vocab_size - 1) for token in value)


def _logit_bias(name: str, value: object, vocab_size: int) -> dict[int, float]:
    """False bans its token."""
    if not isinstance(value, Mapping):
        raise must_be(name, value, "a mapping from token ids to numbers")
    return {
        whole_number(f"A token id in {name}", token, 0, vocab_size - 1): (
            -math.inf if bias is False else real_number(f"{name}[{token}]", bias, -100, 100)
        )
        for token, bias in value.items()
    }


def _checks(vocab_size: int) -> dict[str, Callable[[str, object], Any]]:
    flag = partial(_of_type, kind=bool, expected="True or False")
    return {
        "max_tokens": whole_number,
        "min_tokens": partial(whole_number, low=0),
        "temperature": partial(real_number, low=0, high=100),
        "top_k": partial(whole_number, low=0),
        "top_p": partial(real_number, low=0, high=1, above=True),
        "min_p": partial(real_number, low=0, high=1),
        "typical_p": partial(real_number, low=0, high=1, above=True),
        "repetition_penalty": partial(real_number, low=0.01, high=100),
        "presence_penalty": partial(real_number, low=-2, high=2),
        "frequency_penalty": partial(real_number, low=-2, high=2),
        "logit_bias": partial(_logit_bias, vocab_size=vocab_size),
        "stop": _stop,
        "stop_token_ids": partial(_stop_tokens, vocab_size=vocab_size),
        "include_stop_str_in_output": flag,
        "ignore_eos": flag,
        "skip_special_tokens": flag,
        "seed": partial(whole_number, low=-(2**63), high=2**64 - 1),
        "logprobs": flag,
        "top_logprobs": partial(whole_number, low=0, high=100),
        "raw": flag,
        "chat_template_kwargs": partial(_of_type, kind=Mapping, expected="a mapping"),
        "continue_final_message": flag,
        "schema": checked_schema,
        "tools": checked_tools,
        "tool_choice": checked_tool_choice,
        "parallel_tool_calls": flag,
        "thinking": flag,
        "reasoning_effort": partial(_one_of, words=_EFFORTS),
        "speculate": flag,
        "rule": partial(_one_of, words=("coupled", "rejection")),
        "draft_tokens": partial(whole_number, low=0, high=MAX_GUESSES),
        "prediction": partial(_of_type, kind=str, expected="a string"),
        "lenience": partial(real_number, low=0, high=1, above=True),
        "num_beams": partial(whole_number, high=_MAX_BEAMS),
        "audio": lambda name, value: value,
    }


def checked(settings: Mapping[str, object], vocab_size: int) -> dict[str, Any]:
    """Without the settings that are None."""
    checks = _checks(vocab_size)
    for name in settings.keys() - checks.keys():
        similar = difflib.get_close_matches(name, checks, 1)
        way_out = f"did you mean {similar[0]}?" if similar else f"the settings are {', '.join(checks)}."
        raise ForerunError(f"There is no setting {name!r}; {way_out}")
    given = {name: checks[name](name, value) for name, value in settings.items() if value is not None}
    if given.get("lenience", 1) < 1 and given.get("rule") != "rejection":
        raise ForerunError("lenience belongs to the paper's rule; pass rule='rejection' with it.")
    require_chosen_tool(given.get("tools", []), given.get("tool_choice"))
    if given.get("min_tokens", 0) > given.get("max_tokens", math.inf):
        raise ForerunError("min_tokens is above max_tokens; lower it.")
    if given.get("num_beams", 1) > 1:
        for name in _against_beams(given):
            raise ForerunError(f"Beam search cannot be combined with {name}; drop that, or num_beams.")
    return given


def checked_as(name: str, setting: str, value: object, vocab_size: int) -> Any:
    """One setting's value, which an error calls by the `name` that it came under."""
    return _checks(vocab_size)[setting](name, value)


def _against_beams(settings: Mapping[str, Any]) -> list[str]:
    clashes = [name for name in ("temperature", "stop", "tools") if settings.get(name)]
    clashes += ["schema"] * ("schema" in settings)
    return clashes + ["rule='rejection'"] * (settings.get("rule") == "rejection")


def _implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """What a call says without naming it. That overrules the checkpoint too."""
    asks = given.get("speculate") or given.keys() & {"draft_tokens", "prediction", "rule"}
    implied: dict[str, Any] = {"asks_to_speculate": bool(asks)}
    if given.get("num_beams", 1) > 1:
        implied["temperature"] = 0.0
    elif "temperature" in given or _against_beams(given):
        implied["num_beams"] = 1
    if "reasoning_effort" in given:
        implied["thinking"] = given["reasoning_effort"] != "none"
    return implied


def settle(settings: Mapping[str, object], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    given = checked(settings, vocab_size)
    values = {
        "seed": secrets.randbits(32),
        "chat_template_kwargs": {},
        **defaults,
        **_implied(given),
        **given,
    }
    if values.get("num_beams", 1) > 1:
        for name in _against_beams(values):
            way_out = "stop=[]" if name == "stop" else "temperature"
            raise ForerunError(
                f"Beam search cannot go with the checkpoint's {name}; pass num_beams=1, or {way_out}."
            )
    if (cutoffs := values.pop("cutoffs", ())) and values["temperature"]:
        raise ForerunError(
            f"The checkpoint samples with {cutoffs[0]}, which Forerun lacks; pass temperature=0, "
            "or take that field out of a copy's generation config."
        )
    sampling = {field.name: values.pop(field.name) for field in fields(Sampling) if field.name in values}
    return Options(Sampling(**sampling), **values)
