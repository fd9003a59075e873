"""Checks of `choices`, `regex` and `grammar`, and of what cannot go with them."""

from collections.abc import Collection, KeysView, Mapping
from typing import Any

from forerun.errors import ForerunError, must_be
from forerun.settings.checks import is_list

CONSTRAINTS = ("schema", "choices", "regex", "grammar")
MAX_CHOICES, MAX_CHOICES_BYTES = 2_000, 256_000
MAX_GRAMMAR_BYTES = 64_000

# They follow one token after another, and the choices are compared whole.
_AGAINST_CHOICES = [
    "min_tokens",
    "logits_processors",
    "stop_when",
    "no_repeat_ngram_size",
    "bad_words",
    "bad_words_ids",
    "trace",
]


def checked_choices(name: str, value: object, vocab_size: int) -> tuple[str, ...]:
    """A set is refused, since its order would decide a tie, and which choice a seed gives."""
    if not (is_list(value) or isinstance(value, KeysView)):
        raise must_be(name, value, "a list of strings")
    if not 0 < len(value) <= MAX_CHOICES:
        raise ForerunError(f"{name} has {len(value):,} strings; give from 1 to {MAX_CHOICES:,}.")
    if not all(isinstance(each, str) and each for each in value):
        raise must_be(name, value, "a list of strings, none of them empty")
    _require_size(name, value, MAX_CHOICES_BYTES)
    return tuple(dict.fromkeys(map(str.__str__, value)))


def checked_source(name: str, value: object, vocab_size: int) -> str:
    if not isinstance(value, str) or not value:
        raise must_be(name, value, "a string that is not empty")
    _require_size(name, [value], MAX_GRAMMAR_BYTES)
    return value


def _require_size(name: str, texts: Collection[str], most: int) -> None:
    try:
        fits = sum(map(len, texts)) <= most and sum(len(each.encode()) for each in texts) <= most
    except UnicodeEncodeError:
        raise ForerunError(f"{name} has a lone surrogate, which no reply can hold; take it out.") from None
    if not fits:
        raise ForerunError(f"{name} is too large: the limit is {most:,} bytes; shorten it.")


def require_one_constraint(given: Mapping[str, Any]) -> None:
    names = [name for name in CONSTRAINTS if name in given]
    if not names or names == ["schema"]:
        return
    *others, name = names
    others += ["tools"] * bool(given.get("tools") and given.get("tool_choice") != "none")
    others += [each for each in ("ignore_eos", *_AGAINST_CHOICES * (name == "choices")) if given.get(each)]
    for other in others:
        instead = ", or give the choices as a regex such as yes|no" * (other in _AGAINST_CHOICES)
        raise ForerunError(f"{name} cannot be combined with {other}; drop one of them{instead}.")
