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

from forerun.api.schemas import checked_schema, checked_tool_choice, checked_tools, require_chosen_tool
from forerun.decoding.constraints import GenerationRules
from forerun.decoding.sampling import Sampling
from forerun.drafting.function import MAX_GUESSES
from forerun.errors import ForerunError, must_be

Audio: TypeAlias = str | os.PathLike[str] | ArrayLike | tuple[ArrayLike, int]

_MAX_BEAMS = 32
_MAX_STOPS, _MAX_STOP_LENGTH = 256, 1024


class Settings(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `generate_many`. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    seed: int | None
    logprobs: bool | None
    top_logprobs: int | None
    raw: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    schema: Mapping[str, Any] | type | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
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
    stop: Sequence[str] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    raw: bool = False
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    speculate: bool = True
    rule: str = "coupled"
    draft_tokens: int | None = None
    prediction: str = ""
    lenience: float = 1.0
    num_beams: int = 1
    audio: object = None
    choice: int = 0  # only the server sets this, for `n`
    # Only a checkpoint sets these.
    rules: GenerationRules | None = None
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        return () if self.tool_choice == "none" else self.tools

    @property
    def template_variables(self) -> dict[str, Any]:
        # Templates disagree on the name of the switch.
        switches = () if self.thinking is None else ("enable_thinking", "thinking")
        tools = {"tools": self.offered_tools} if self.offered_tools else {}
        return {**self.chat_template_kwargs, **dict.fromkeys(switches, self.thinking), **tools}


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


def _rule(name: str, value: object) -> object:
    if value not in ("coupled", "rejection"):
        raise must_be(name, value, "'coupled' or 'rejection'")
    return value


def _stop(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) and each for each in strings):
        raise must_be(name, value, "a string or a list of strings, none of them empty")
    if len(strings) > _MAX_STOPS or any(len(each) > _MAX_STOP_LENGTH for each in strings):
        raise ForerunError(f"{name} takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters.")
    return tuple(strings)


def _logit_bias(name: str, value: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise must_be(name, value, "a mapping from token ids to numbers")
    return {
        whole_number(f"A token id in {name}", token, 0, vocab_size - 1): real_number(
            f"{name}[{token}]", bias, -100, 100
        )
        for token, bias in value.items()
    }


def _checks(vocab_size: int) -> dict[str, Callable[[str, object], Any]]:
    flag = partial(_of_type, kind=bool, expected="True or False")
    return {
        "max_tokens": whole_number,
        "temperature": partial(real_number, low=0, high=100),
        "top_k": partial(whole_number, low=0),
        "top_p": partial(real_number, low=0, high=1, above=True),
        "min_p": partial(real_number, low=0, high=1),
        "repetition_penalty": partial(real_number, low=0.01, high=100),
        "presence_penalty": partial(real_number, low=-2, high=2),
        "frequency_penalty": partial(real_number, low=-2, high=2),
        "logit_bias": partial(_logit_bias, vocab_size=vocab_size),
        "stop": _stop,
        "seed": partial(whole_number, low=-(2**63), high=2**64 - 1),
        "logprobs": flag,
        "top_logprobs": partial(whole_number, low=0, high=100),
        "raw": flag,
        "chat_template_kwargs": partial(_of_type, kind=Mapping, expected="a mapping"),
        "schema": checked_schema,
        "tools": checked_tools,
        "tool_choice": checked_tool_choice,
        "parallel_tool_calls": flag,
        "thinking": flag,
        "speculate": flag,
        "rule": _rule,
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
    if given.get("num_beams", 1) > 1:
        clashes = [name for name in ("temperature", "stop", "tools") if given.get(name)]
        clashes += ["schema"] * ("schema" in given)
        for name in clashes + ["rule='rejection'"] * (given.get("rule") == "rejection"):
            raise ForerunError(f"Beam search cannot be combined with {name}; drop that, or num_beams.")
    return given


def settle(settings: Mapping[str, object], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    given = checked(settings, vocab_size)
    beams = {"temperature": 0.0} if given.get("num_beams", 1) > 1 else {}
    values = {"seed": secrets.randbits(32), "chat_template_kwargs": {}, **defaults, **beams, **given}
    sampling = {field.name: values.pop(field.name) for field in fields(Sampling) if field.name in values}
    return Options(Sampling(**sampling), **values)
