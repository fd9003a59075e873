"""A call's settings: checked, and filled in from the checkpoint's generation config."""

import difflib
import math
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from forerun.decoding.sampling import Sampling
from forerun.drafting.function import MAX_GUESSES
from forerun.errors import ForerunError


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
    speculate: bool | None
    rule: Literal["coupled", "rejection"] | None
    draft_tokens: int | None
    prediction: str | None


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
    speculate: bool = True
    rule: str = "coupled"
    draft_tokens: int | None = None
    prediction: str = ""


def _refuse(name: str, value: object, expected: str) -> ForerunError:
    return ForerunError(f"{name} is {value!r:.60}, but must be {expected}.")


def whole_number(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" * (low > -math.inf)
        raise _refuse(name, value, f"a whole number{bounds}")
    return int(value)


def _number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or value < low
        or not value <= high
        or (above and value == low)
    ):
        raise _refuse(
            name, value, f"a number {'above' if above else 'from'} {low} {'up to' if above else 'to'} {high}"
        )
    return float(value)


def _of_type(name: str, value: object, kind: type, expected: str) -> object:
    if not isinstance(value, kind):
        raise _refuse(name, value, expected)
    return value


def _rule(name: str, value: object) -> object:
    if value not in ("coupled", "rejection"):
        raise _refuse(name, value, "'coupled' or 'rejection'")
    return value


def _stop(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) and each for each in strings):
        raise _refuse(name, value, "a string or a list of strings, none of them empty")
    return tuple(strings)


def _logit_bias(name: str, value: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _refuse(name, value, "a mapping from token ids to numbers")
    return {
        whole_number(f"A token id in {name}", token, 0, vocab_size - 1): _number(
            f"{name}[{token}]", bias, -100, 100
        )
        for token, bias in value.items()
    }


def _checks(vocab_size: int) -> dict[str, Callable[[str, object], Any]]:
    flag = partial(_of_type, kind=bool, expected="True or False")
    return {
        "max_tokens": whole_number,
        "temperature": partial(_number, low=0, high=100),
        "top_k": partial(whole_number, low=0),
        "top_p": partial(_number, low=0, high=1, above=True),
        "min_p": partial(_number, low=0, high=1),
        "repetition_penalty": partial(_number, low=0.01, high=100),
        "presence_penalty": partial(_number, low=-2, high=2),
        "frequency_penalty": partial(_number, low=-2, high=2),
        "logit_bias": partial(_logit_bias, vocab_size=vocab_size),
        "stop": _stop,
        "seed": partial(whole_number, low=-(2**63), high=2**64 - 1),
        "logprobs": flag,
        "top_logprobs": partial(whole_number, low=0, high=100),
        "raw": flag,
        "chat_template_kwargs": partial(_of_type, kind=Mapping, expected="a mapping"),
        "speculate": flag,
        "rule": _rule,
        "draft_tokens": partial(whole_number, low=0, high=MAX_GUESSES),
        "prediction": partial(_of_type, kind=str, expected="a string"),
    }


def checked(settings: Mapping[str, object], vocab_size: int) -> dict[str, Any]:
    """Without the settings that are None."""
    checks = _checks(vocab_size)
    for name in settings.keys() - checks.keys():
        similar = difflib.get_close_matches(name, checks, 1)
        way_out = f"did you mean {similar[0]}?" if similar else f"the settings are {', '.join(checks)}."
        raise ForerunError(f"There is no setting {name!r}; {way_out}")
    return {name: checks[name](name, value) for name, value in settings.items() if value is not None}


# Rules of a generation config that we do not apply, each with the value that turns it off.
_UNAPPLIED = {
    "bad_words_ids": [], "begin_suppress_tokens": [], "epsilon_cutoff": 0, "eta_cutoff": 0,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "min_length": 0, "min_new_tokens": 0,
    "no_repeat_ngram_size": 0, "num_beams": 1, "sequence_bias": [], "stop_strings": [], "suppress_tokens": [],
    "typical_p": 1,
}  # fmt: skip


def checkpoint_defaults(config: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The settings that a generation config asks for. Decoding is greedy unless it asks to sample."""
    if unapplied := [name for name, off in _UNAPPLIED.items() if config.get(name) not in (None, off)]:
        warnings.warn(
            f"Not applying these fields of generation_config.json: {', '.join(unapplied)}.", stacklevel=1
        )
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    try:
        defaults = checked({name: config.get(name) for name in names}, vocab_size)
    except ForerunError as error:
        raise ForerunError(f"In generation_config.json, {error}") from error
    return defaults | {"temperature": defaults.get("temperature", 1.0) if config.get("do_sample") else 0.0}


def settle(settings: Mapping[str, object], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    values = {"seed": secrets.randbits(32), "chat_template_kwargs": {}, **defaults} | checked(
        settings, vocab_size
    )
    sampling = {field.name: values.pop(field.name) for field in fields(Sampling) if field.name in values}
    return Options(Sampling(**sampling), **values)
